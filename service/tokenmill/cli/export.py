"""The commands that make, check and list exports."""

from pathlib import Path
from typing import Any

import click

from tokenmill.cli import flags
from tokenmill.errors import ModelFolderError
from tokenmill.machine import allowed_cpus
from tokenmill.store.layouts import LAYOUTS


@click.command()
@click.argument("model")
@flags.setting(
    "--output", "The folder to create.", type=click.Path(path_type=Path), show_default="in the store"
)
@flags.models_dir
@flags.revision
@flags.precision
@flags.provider
@click.option(
    "--layout",
    type=click.Choice(list(LAYOUTS)),
    help="The graph's form. All but packed, the default, use standard operators only, and default to fp32.",
)
@click.option("--opset", type=int, help="The ONNX opset of a standard layout.  [default: 18]")
@click.option("--max-context", type=int, help="The most tokens.  [default: all; static 2048; blocks 512]")
@click.option("--guess-length", type=int, help="Tokens in a step of the blocks layout.  [default: 5]")
@flags.overrides
@click.option("--random-weights", is_flag=True, help="Export from the config alone.")
@flags.tokenizer
@flags.chat_template
@flags.threads
def export(
    model: str,
    output: Path | None,
    models_dir: Path | None,
    revision: str | None,
    provider: str,
    tokenizer: str | None,
    chat_template: str | None,
    threads: int | None,
    **options: Any,
) -> None:
    """Export a checkpoint, and check it against transformers.

    MODEL is a hub id, a checkpoint folder or a LoRA adapter.
    """
    from tokenmill.exports.exporter import Exporter
    from tokenmill.runtime.session import USUAL_PRECISION, choose_provider
    from tokenmill.store.options import ExportOptions
    from tokenmill.store.pinning import ExportRequest

    request = ExportRequest(model, revision, ExportOptions(**options), tokenizer, chat_template)
    target = choose_provider(provider) if provider == "auto" else provider  # A CPU can export for a GPU.
    exporter = Exporter(threads or allowed_cpus(), flags.progress_printer(), USUAL_PRECISION[target])
    if output:
        spec = exporter.export(request, output.expanduser())
    else:
        spec = exporter.stored(request, flags.store_at(models_dir))
    assert spec.verification
    click.echo(spec.verification.table())
    click.echo(f"The export is in {output.expanduser() if output else spec.folder}")


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--against", metavar="CHECKPOINT", required=True, help="The hub id or folder it was made from.")
@flags.revision
@flags.onnx_file
@flags.threads
def verify(
    folder: Path, against: str, revision: str | None, onnx_file: str | None, threads: int | None
) -> None:
    """Compare any ONNX decoder with its checkpoint.

    Exits with 1 if they differ by more than the gate for its precision.
    """
    from tokenmill.exports.exporter import Exporter
    from tokenmill.store.manifest import Manifest, is_model_folder
    from tokenmill.store.options import ExportOptions
    from tokenmill.store.pinning import ExportRequest

    options = Manifest.read(folder).identity.options if is_model_folder(folder) else ExportOptions()
    exporter = Exporter(threads or allowed_cpus(), flags.progress_printer())
    exporter.check(folder.resolve(), onnx_file, ExportRequest(against, revision, options))


@click.command()
@flags.models_dir
def models(models_dir: Path | None) -> None:
    """List the store."""
    store = flags.store_at(models_dir)
    rows: list[tuple[str, ...]] = []
    for folder, manifest in store.manifests():
        try:
            manifest.check_sizes(folder)
        except ModelFolderError as error:
            click.echo(error, err=True)
            continue
        options, kl = manifest.identity.options, manifest.verification.overall.mean_kl
        size = f"{manifest.size / 1e6:,.0f} MB"
        rows.append((folder.name, size, str(options.precision), str(options.layout), f"{kl:.2g}"))
    if not rows:
        return click.echo(f"There are no models in {store.root}. Make one with `tokenmill export MODEL`.")
    rows.insert(0, ("NAME", "SIZE", "PRECISION", "LAYOUT", "KL"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
    return None
