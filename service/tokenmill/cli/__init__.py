"""The command line. Commands import what they need when they run, so that --help is quick."""

import gc
import logging
import os
import signal
import sys
from typing import Any

import click

from tokenmill.cli.batch import batch
from tokenmill.cli.export import export, models, verify
from tokenmill.cli.generate import generate
from tokenmill.cli.serve import serve
from tokenmill.errors import TokenmillError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TokenmillError as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands,
    commands=[serve, generate, batch, export, verify, models],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="tokenmill")
def main() -> None:
    """Export Hugging Face checkpoints to ONNX, verify them, and serve them."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Or it warns that there is no torch.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's pool would only spin against the model's.
    # A collection stalls every stream. These keep the young ones under 30,000 objects, and full ones rare.
    gc.set_threshold(10_000, 1, 3000)
    # Beside a thread that parses a large body, the engine and the event loop wait this long for the GIL,
    # many times in each step. Python's default is 5 ms.
    sys.setswitchinterval(0.001)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tokenmill").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as for Ctrl-C.
