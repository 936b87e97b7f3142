"""`tokenmill batch`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from tokenmill.cli import flags


@click.command()
@click.argument("model")
@click.argument("requests", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    help="The results' file.",
)
@flags.running
def batch(model: str, requests: Path, output: Path, **given: Any) -> None:
    """Answer a file in OpenAI's batch format.

    MODEL answers every line, whatever model the line names. Run it again to resume, and to retry the lines
    that failed. Exits with 1 if any line failed.
    """
    from tokenmill.batch_files.run import BatchRun
    from tokenmill.local import LocalModel

    failed = 0
    with closing(BatchRun(requests, output, model)) as run:
        earlier = len(run.lines) - len(run.remaining)
        if run.remaining:
            with (
                LocalModel(model, on_progress=flags.progress_printer(), **given) as local,
                click.progressbar(
                    length=len(run.lines), label="Answering", show_pos=True, file=sys.stderr
                ) as bar,
            ):
                bar.update(earlier)
                # Twice the batch, so that a prepared request is waiting whenever a row comes free.
                for succeeded in run.answer(local, at_once=2 * given["max_batch"]):
                    failed += not succeeded
                    bar.update(1)
        else:
            run.finish()
    click.echo(
        f"{len(run.remaining) - failed} answered, {failed} failed, {earlier} already in {output}", err=True
    )
    if failed:
        sys.exit(1)
