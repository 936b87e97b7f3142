"""All that serving needs from a checkpoint beside the graph."""

from pathlib import Path

from tokenmill.export.checkpoint import Checkpoint
from tokenmill.store.manifest import CHAT_TEMPLATE, TOKENIZER, GenerationDefaults


def write_tokenizer(checkpoint: Checkpoint, folder: Path) -> None:
    backend = checkpoint.tokenizer.backend_tokenizer
    backend.no_truncation()  # Training scripts leave these two set, and they would cut or pad prompts.
    backend.no_padding()
    backend.save(str(folder / TOKENIZER), pretty=False)
    template = checkpoint.tokenizer.chat_template
    if template := template.get("default") if isinstance(template, dict) else template:
        (folder / CHAT_TEMPLATE).write_bytes(template.encode())


def special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """The names that a chat template may use, such as `bos_token`."""
    return {
        name: token
        for name, token in checkpoint.tokenizer.special_tokens_map.items()
        if isinstance(token, str)
    }


def generation_defaults(checkpoint: Checkpoint) -> GenerationDefaults:
    config = checkpoint.generation
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    stops = {*ends, checkpoint.tokenizer.eos_token_id, _end_of_turn(checkpoint)} - {None}
    options = {name: getattr(config, name, None) for name in GenerationDefaults.model_fields}
    chosen = {name: value for name, value in options.items() if value is not None}
    return GenerationDefaults.model_validate(chosen | {"stop_token_ids": sorted(stops)})


def _end_of_turn(checkpoint: Checkpoint) -> int | None:
    """The special token with which the template closes a reply. Fine-tunes often forget to list it."""
    tokenizer, reply = checkpoint.tokenizer, "The end of the reply"
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": reply}]
    try:
        _, found, closing = tokenizer.apply_chat_template(chat, tokenize=False).rpartition(reply)
    except Exception:  # No template, or one that refuses this chat in its own way.
        return None
    special = {
        token.content: index for index, token in tokenizer.added_tokens_decoder.items() if token.special
    }
    matches = [text for text in special if found and closing.lstrip().startswith(text)]
    return special[max(matches, key=len)] if matches else None
