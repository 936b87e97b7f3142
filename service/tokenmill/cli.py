"""The command line. Commands import what they need when they run, so that --help is quick."""

import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from tokenmill.errors import TokenmillError
from tokenmill.machine import allowed_cpus, allowed_memory

if TYPE_CHECKING:
    from tokenmill.serving.exports import Exporter
    from tokenmill.store.manifest import Precision

Command = TypeVar("Command", bound=Callable[..., Any])
POSITIVE = click.IntRange(min=1)


class _Setting(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = super().resolve_envvar_value(ctx)
        # Kubernetes sets TOKENMILL_PORT=tcp://10.0.0.7:8000 in pods beside a Service of that name.
        return None if value and value.startswith("tcp://") else value


def setting(flag: str, description: str, **options: Any) -> Callable[[Command], Command]:
    """A flag that is also a TOKENMILL_* variable."""
    variable = "TOKENMILL_" + flag.removeprefix("--").partition("/")[0].replace("-", "_").upper()
    options.setdefault("show_default", True)
    return click.option(flag, cls=_Setting, envvar=variable, show_envvar=True, help=description, **options)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TokenmillError as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="tokenmill")
def main() -> None:
    """Export Hugging Face checkpoints to ONNX, verify them, and serve them."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tokenmill").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as for Ctrl-C.


revision_setting = setting("--revision", "A hub model's branch, tag or commit.", show_default="main")
precision_setting = setting(
    "--precision", "How to store the weights.", type=click.Choice(["int8", "fp32"]), show_default="int8"
)
threads_setting = setting(
    "--threads",
    "Threads for the model.",
    type=POSITIVE,
    default=allowed_cpus,
    show_default="the cores allowed",
)


@main.command()
@click.argument("model")
@setting("--output", "The folder to create.", type=click.Path(path_type=Path), required=True)
@precision_setting
@revision_setting
@threads_setting
def export(
    model: str, output: Path, precision: "Precision | None", revision: str | None, threads: int
) -> None:
    """Export MODEL, a hub id or a checkpoint folder, and check it against transformers."""
    from tokenmill.serving.exports import ExportRequest
    from tokenmill.store.manifest import Manifest

    _exporter(threads).export(ExportRequest(model, revision, precision), output)
    click.echo(Manifest.read(output).verification.table())
    click.echo(f"The export is in {output}")


@main.command()
@click.argument("model", envvar="TOKENMILL_MODEL")
@setting("--host", "The address to listen on.", default="127.0.0.1")
@setting("--port", "The port to listen on. 0 takes a free one.", type=click.IntRange(0, 65535), default=8000)
@setting(
    "--models-dir",
    "Where exports are kept.",
    type=click.Path(file_okay=False, path_type=Path),
    default=lambda: Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tokenmill", "models"),
    show_default="~/.cache/tokenmill/models",
)
@revision_setting
@precision_setting
@setting(
    "--served-model-name", "A name for clients to ask for. Repeatable.", multiple=True, show_default="MODEL"
)
@threads_setting
@setting("--max-batch", "Requests that run at once.", type=click.IntRange(1, 1024), default=32)
@setting("--max-queue", "Requests that may wait. More get a 429.", type=click.IntRange(min=0), default=256)
@setting(
    "--max-context",
    "Tokens in a prompt and its reply.",
    type=click.IntRange(min=2),
    show_default="the model's",
)
@setting(
    "--kv-cache-mb",
    "The most memory for the cache.",
    type=POSITIVE,
    default=lambda: allowed_memory() // 4 >> 20,
    show_default="a quarter of the memory allowed",
)
def serve(
    model: str,
    host: str,
    port: int,
    models_dir: Path,
    revision: str | None,
    precision: "Precision | None",
    served_model_name: tuple[str, ...],
    threads: int,
    max_batch: int,
    max_queue: int,
    max_context: int | None,
    kv_cache_mb: int,
) -> None:
    """Serve MODEL: a hub id, a checkpoint folder or an exported folder. Exports on first use."""
    from tokenmill.api.server import HttpServer
    from tokenmill.runtime.session import use_threads
    from tokenmill.serving.exports import ExportRequest
    from tokenmill.serving.model import ModelSettings
    from tokenmill.serving.service import Service
    from tokenmill.store.folders import Store

    use_threads(threads)
    request, store = ExportRequest(model, revision, precision), Store(models_dir.expanduser())
    settings = ModelSettings(served_model_name or (model,), max_batch, max_context)
    try:
        with (
            closing(Service(kv_cache_mb << 20, max_queue)) as service,
            HttpServer(service, host, port) as server,
        ):
            loaded = service.load(_exporter(threads).find_or_export(request, store), settings)
            click.echo(loaded.manifest.verification.table(), err=True)
            click.echo(
                f"Serving {settings.names[0]} ({loaded.manifest.identity.precision}, context {loaded.context}, "
                f"{threads} threads, cache up to {kv_cache_mb} MB) at {server.url}",
                err=True,
            )
            server.wait()
    except KeyboardInterrupt:
        return
    sys.exit("The HTTP server stopped by itself.")


def _exporter(threads: int) -> "Exporter":
    from tokenmill.serving.exports import Exporter

    start = time.monotonic()
    return Exporter(
        threads,
        lambda p: click.echo(f"[{p.fraction:4.0%} {time.monotonic() - start:4.0f} s] {p.stage}", err=True),
    )
