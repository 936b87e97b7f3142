"""The `tokenmill` command. It wraps even the imports, since a lack of memory first shows there."""

import sys

from tokenmill.failures import explain


def main() -> None:
    try:
        from tokenmill import cli

        cli.main(prog_name="tokenmill")
    except SystemExit:
        raise
    except BaseException as error:  # A panic in a Rust library is not an Exception.
        if message := explain(error):
            sys.exit(f"Error: {message}")
        raise


if __name__ == "__main__":
    main()
