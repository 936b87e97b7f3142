"""`tokenmill batch`."""

import sys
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

    MODEL answers every line, whatever model the line names. Run it again to resume.
    """
    from tokenmill.batch_files import BatchRun
    from tokenmill.local import LocalModel

    run = BatchRun(requests, output, model)
    failed = 0
    if run.remaining:
        with (
            LocalModel(model, on_progress=flags.progress_printer(), **given) as local,
            click.progressbar(
                length=len(run.lines), label="Answering", show_pos=True, file=sys.stderr
            ) as bar,
        ):
            bar.update(len(run.lines) - len(run.remaining))
            for succeeded in run.answer(local, at_once=2 * given["max_batch"]):
                failed += not succeeded
                bar.update(1)
    earlier = len(run.lines) - len(run.remaining)
    click.echo(
        f"{len(run.remaining) - failed} answered, {failed} failed, {earlier} already in {output}", err=True
    )
