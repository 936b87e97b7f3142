"""All that serving needs from a checkpoint beside the graph."""

from pathlib import Path

from tokenmill.exporter.load.checkpoint import Checkpoint
from tokenmill.store.manifest import CHAT_TEMPLATE, TOKENIZER, GenerationDefaults


def write_tokenizer(checkpoint: Checkpoint, folder: Path) -> None:
    if checkpoint.tokenizer is None:
        return
    backend = checkpoint.tokenizer.backend_tokenizer
    backend.no_truncation()  # Training scripts leave these two set, and they would cut or pad prompts.
    backend.no_padding()
    backend.save(str(folder / TOKENIZER), pretty=False)
    template = checkpoint.tokenizer.chat_template
    if template := template.get("default") if isinstance(template, dict) else template:
        (folder / CHAT_TEMPLATE).write_bytes(template.encode())


def special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """The names that a chat template may use, such as `bos_token`."""
    named = getattr(checkpoint.tokenizer, "special_tokens_map", {})
    return {name: token for name, token in named.items() if isinstance(token, str)}


def generation_defaults(checkpoint: Checkpoint) -> GenerationDefaults:
    config = checkpoint.generation.to_dict()
    ends = [config.get("eos_token_id"), getattr(checkpoint.tokenizer, "eos_token_id", None)]
    return GenerationDefaults.of(config, [*ends, _end_of_turn(checkpoint)])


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
