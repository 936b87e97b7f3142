"""The flags that several commands share."""

import json
import time
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tokenmill.serving.settings import Settings

if TYPE_CHECKING:
    from tokenmill.exports.messages import Progress
    from tokenmill.store.folders import Store

Decorator = Callable[[Any], Any]
POSITIVE = click.IntRange(min=1)


class _Setting(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = super().resolve_envvar_value(ctx)
        # Kubernetes sets TOKENMILL_PORT=tcp://10.0.0.7:8000 in pods beside a Service of that name.
        return None if not value or value.startswith("tcp://") else value


def setting(flag: str, description: str, **options: Any) -> Decorator:
    """A flag that is also a TOKENMILL_* variable."""
    variable = "TOKENMILL_" + flag.removeprefix("--").partition("/")[0].replace("-", "_").upper()
    options.setdefault("show_default", True)
    return click.option(flag, cls=_Setting, envvar=variable, show_envvar=True, help=description, **options)


def together(*flags: Decorator) -> Decorator:
    return lambda command: reduce(lambda decorated, flag: flag(decorated), reversed(flags), command)


def _read_text(_: click.Context, __: click.Parameter, path: Path | None) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig") if path else None
    except UnicodeDecodeError:
        raise click.BadParameter(f"{path} is not UTF-8 text.") from None


def _read_overrides(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    overrides = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.")
        try:
            overrides[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except ValueError:
            overrides[key] = text
    return overrides


models_dir = setting(
    "--models-dir",
    "The store, where exports are kept.",
    type=click.Path(file_okay=False, path_type=Path),
    show_default="~/.cache/tokenmill/models",
)
revision = setting("--revision", "A hub model's branch, tag or commit.", show_default="main")
precision = setting(
    "--precision",
    "How to store the weights.",
    type=click.Choice(["int8", "int4", "fp16", "fp32"]),
    show_default="int8; fp16 on CUDA",
)
tokenizer = setting("--tokenizer", "A hub id or folder to take the tokenizer from.")
chat_template = setting(
    "--chat-template",
    "A Jinja file to use as the chat template.",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    callback=_read_text,
)
overrides = click.option(
    "--set",
    "config_overrides",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_read_overrides,
    help="Changes the model's config, such as rope_parameters.factor=4. Repeatable.",
)
onnx_file = setting("--onnx-file", "Which graph to use, in another tool's folder that has several.")
threads = setting("--threads", "Threads for the model.", type=POSITIVE, show_default="the cores allowed")
provider = setting("--provider", "Where to run.", type=click.Choice(["auto", "cpu", "cuda"]), default="auto")
running = together(
    models_dir,
    revision,
    precision,
    setting("--draft-model", "A smaller model with the same tokenizer, to draft tokens with."),
    threads,
    provider,
    setting(
        "--max-batch", "Requests that run at once.", type=click.IntRange(1, 1024), default=Settings.max_batch
    ),
    setting(
        "--max-context", "Tokens in a prompt and its reply.", type=click.IntRange(min=2), show_default="all"
    ),
    setting(
        "--kv-cache-mb", "The most memory for the cache.", type=POSITIVE, show_default="a quarter of all"
    ),
    setting("--prefix-cache/--no-prefix-cache", "Reuse other requests' prompts.", default=True),
    setting("--speculation/--no-speculation", "Draft several tokens a step.", default=True),
)


def store_at(root: Path | None) -> "Store":
    from tokenmill.store.folders import Store

    return Store.at(root)


def progress_printer() -> Callable[["Progress"], None]:
    start = time.monotonic()

    def show(progress: "Progress") -> None:
        line = f"[{progress.fraction:4.0%} {time.monotonic() - start:4.0f} s] {progress.stage}"
        click.echo(progress.report or line, err=not progress.report)

    return show
