"""`tokenmill generate`."""

import sys
from typing import Any

import click

from tokenmill.cli import flags


@click.command()
@click.argument("model")
@click.argument("prompt")
@click.option("--system", help="A system message.")
@click.option("--raw", is_flag=True, help="Continue the text, as for a model with no chat template.")
@click.option("--max-tokens", type=int, help="The longest reply.  [default: to its end; 256 for raw text]")
@click.option("--temperature", type=float, help="0 is greedy.  [default: the model's]")
@click.option("--top-p", type=float, help="Sample from this much of the probability.")
@click.option("--seed", type=int, help="Makes a sampled reply repeatable.")
@flags.running
def generate(model: str, prompt: str, system: str | None, raw: bool, **given: Any) -> None:
    """Stream one answer, with no server.

    A PROMPT of - is read from standard input.
    """
    from tokenmill.local import LocalModel

    if raw and system:
        raise click.UsageError("--system is for a chat, so it cannot go with --raw.")
    prompt = sys.stdin.read().removeprefix("\ufeff") if prompt == "-" else prompt
    if not prompt.strip():
        raise click.UsageError("PROMPT is empty.")
    options = {name: given.pop(name) for name in ("max_tokens", "temperature", "top_p", "seed")}
    with LocalModel(model, on_progress=flags.progress_printer(), **given) as local:
        if system or (local.can_chat and not raw):
            turns = {"system": system, "user": prompt}
            pieces = local.stream(
                [{"role": r, "content": text} for r, text in turns.items() if text], **options
            )
        else:
            limit = options.pop("max_tokens")
            pieces = local.stream(
                prompt, max_tokens=min(256, local.context // 2) if limit is None else limit, **options
            )
        for piece in pieces:
            click.echo(piece, nl=False)
        click.echo()
