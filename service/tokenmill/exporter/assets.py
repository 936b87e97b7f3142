"""All that serving needs from a checkpoint beside the graph."""

from pathlib import Path

from tokenmill.exporter.load.checkpoint import Checkpoint
from tokenmill.exporter.load.tokenizer import CheckpointTokenizer
from tokenmill.exporter.verify.tokenizer import verify_tokenizer
from tokenmill.store.manifest import CHAT_TEMPLATE, TOKENIZER, GenerationDefaults


def write_tokenizer(checkpoint: Checkpoint, folder: Path) -> None:
    if (tokenizer := checkpoint.tokenizer) is None:
        return
    tokenizer.backend.save(str(folder / TOKENIZER), pretty=False)
    verify_tokenizer(folder / TOKENIZER, tokenizer.reference)
    if tokenizer.chat_template:
        (folder / CHAT_TEMPLATE).write_bytes(tokenizer.chat_template.encode())


def special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    return checkpoint.tokenizer.special_tokens if checkpoint.tokenizer else {}


def generation_defaults(checkpoint: Checkpoint) -> GenerationDefaults:
    config = checkpoint.generation.to_dict()
    ends = [config.get("eos_token_id")]
    if tokenizer := checkpoint.tokenizer:
        end_of_text = tokenizer.special_tokens.get("eos_token")
        ends += [tokenizer.backend.token_to_id(end_of_text) if end_of_text else None, _end_of_turn(tokenizer)]
    return GenerationDefaults.of(config, ends)


def _end_of_turn(tokenizer: CheckpointTokenizer) -> int | None:
    """The special token with which the template closes a reply. Fine-tunes often forget to list it."""
    reply = "The end of the reply"
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": reply}]
    _, found, closing = (tokenizer.render(chat) or "").rpartition(reply)
    added = tokenizer.backend.get_added_tokens_decoder()
    special = {token.content: id for id, token in added.items() if token.special}
    matches = [text for text in special if found and closing.lstrip().startswith(text)]
    return special[max(matches, key=len)] if matches else None
