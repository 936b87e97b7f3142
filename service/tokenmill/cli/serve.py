"""`tokenmill serve`."""

import json
import logging
import secrets
import shlex
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tokenmill.cli import flags
from tokenmill.cli.flags import setting
from tokenmill.errors import TokenmillError
from tokenmill.logs import JsonLines, StartUpLines
from tokenmill.serving.settings import Settings

if TYPE_CHECKING:
    from tokenmill.api.access import Access
    from tokenmill.serving.service import Service

_UNGUARDED = (
    "{url} is open beyond this machine, with no key: anyone who reaches it can use it. See --api-key."
)


def _keys(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...]:
    from tokenmill.api.access import split_keys

    keys = split_keys(" ".join(given))
    if given and not keys:
        raise click.BadParameter("is empty.")
    return keys


@click.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1, envvar="TOKENMILL_MODEL")
@setting("--host", "The address to listen on.", default="127.0.0.1")
@setting("--port", "The port to listen on. 0 takes a free one.", type=click.IntRange(0, 65535), default=8000)
@setting(
    "--served-model-name", "A name for clients to ask for. Repeatable.", multiple=True, show_default="MODEL"
)
@flags.running
@flags.tokenizer
@flags.chat_template
@flags.onnx_file
@setting("--max-queue", "Requests that may wait.", type=click.IntRange(min=0), default=Settings.max_queue)
@setting(
    "--queue-timeout",
    "Seconds that they may wait.",
    type=click.FloatRange(0.01),
    default=Settings.queue_timeout,
)
@setting(
    "--grace-period", "Seconds for running requests after SIGTERM.", type=click.FloatRange(0), default=25
)
@setting("--api-key", "A key that clients must send. Repeatable.", multiple=True, callback=_keys)
@setting(
    "--admin-key",
    "The key for exporting, loading and deleting.",
    type=str.strip,
    metavar="TEXT",
    show_default="on loopback, a random one",
)
@setting("--cors-origin", "A web origin that may call the server. Repeatable.", multiple=True)
@setting(
    "--allowed-host", "A name that the server is reached by, as through a proxy. Repeatable.", multiple=True
)
@setting(
    "--checkpoint-root",
    "The folder under which export jobs may read checkpoints.",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
def serve(models: tuple[str, ...], **given: Any) -> None:
    """Serve models over HTTP, exporting them on first use.

    MODEL is a hub id, a checkpoint folder, an ONNX folder or a name in the store.
    """
    from tokenmill.api.app import create_app
    from tokenmill.api.server import HttpServer
    from tokenmill.exports.jobs import Jobs
    from tokenmill.runtime.session import share_one_pool
    from tokenmill.serving.service import Service

    for flag in ("served_model_name", "revision", "draft_model", "tokenizer", "chat_template", "onnx_file"):
        if given[flag] and len(models) != 1:
            raise click.UsageError(f"--{flag.replace('_', '-')} needs exactly one MODEL.")
    access = _access(given)
    settings = Settings(**{name: given[name] for name in Settings.__dataclass_fields__})
    share_one_pool(settings.threads)
    log = logging.getLogger().handlers[0]
    log.setFormatter(StartUpLines())
    with (
        suppress(KeyboardInterrupt),
        closing(Service(settings)) as service,
        closing(Jobs(service.loader, flags.store_at(given["models_dir"]))) as jobs,
        HttpServer(
            create_app(service, jobs, access, given["checkpoint_root"]), access.host, given["port"]
        ) as server,
    ):
        if not (access.on_loopback or access.api_keys):
            click.echo(f"Warning   {_UNGUARDED.format(url=server.url)}", err=True)
        with service.lifecycle.start_up():
            for model in models:
                _load(service, model, given)
        new_key = None if given["admin_key"] else access.admin_key
        click.echo(_welcome(service, server.url, bool(access.api_keys), new_key), err=True)
        log.setFormatter(JsonLines())
        try:
            server.wait()
            raise TokenmillError("The HTTP server stopped by itself.")
        except KeyboardInterrupt:
            service.lifecycle.drain(given["grace_period"])


def _access(given: dict[str, Any]) -> "Access":
    from tokenmill.api.access import Access, is_loopback, split_keys, split_origins

    # A person at this machine reads the new key in their terminal. Elsewhere, it would only end up in logs.
    admin_key = given["admin_key"] or (secrets.token_hex(16) if is_loopback(given["host"]) else None)
    origins, hosts = (
        split_origins(" ".join(given["cors_origin"])),
        split_keys(" ".join(given["allowed_host"])),
    )
    return Access(given["host"], given["api_key"], admin_key, origins, hosts)


def _load(service: "Service", model: str, given: dict[str, Any]) -> None:
    from tokenmill.store.options import ExportOptions
    from tokenmill.store.pinning import ExportRequest

    options = ExportOptions(precision=given["precision"])
    service.loader.find_and_load(
        ExportRequest(model, given["revision"], options, given["tokenizer"], given["chat_template"]),
        flags.store_at(given["models_dir"]),
        flags.progress_printer(),
        names=given["served_model_name"],
        draft=given["draft_model"],
        graph=given["onnx_file"],
    )


def _welcome(service: "Service", url: str, needs_key: bool, new_admin_key: str | None) -> str:
    lines = []
    for model in service.models:
        checked = model.spec.verification
        accuracy = f"KL {checked.overall.mean_kl:.2g} from transformers" if checked else "not verified"
        lines += [checked.table()] if checked else []
        lines.append(f"Model     {model.name}: {model.spec.precision}, {accuracy}, context {model.context}")
    lines.append(
        f"Running   on {service.loader.provider}, {service.loader.threads} threads, "
        f"cache up to {service.loader.budget.capacity >> 20} MB"
    )
    lines.append(f"Ready at  {url}")
    if new_admin_key:
        lines.append(f"Admin at  {url}/#admin-key={new_admin_key}")
    if not service.models:
        return "\n".join([*lines, "No model is loaded. Export one on that page, or with POST /v1/exports."])
    chat = {"messages": [{"role": "user", "content": "Hello"}]}
    path, body = (
        ("chat/completions", chat)
        if service.models[0].spec.chat_template
        else ("completions", {"prompt": "Once"})
    )
    key = ' -H "Authorization: Bearer $API_KEY"' if needs_key else ""
    curl = f"curl {url}/v1/{path}{key} -d {shlex.quote(json.dumps({**body, 'max_tokens': 32}))}"
    return "\n".join([*lines, f"Try       {curl}"])
