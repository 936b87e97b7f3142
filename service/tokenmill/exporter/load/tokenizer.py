"""Opens a checkpoint's tokenizer as the model was trained with it.

transformers does not load `tokenizer.json` as it is. The class that `tokenizer_config.json` names takes the
vocabulary from the file, and builds the other steps from its own code. A model that borrows a class loses
whatever it does differently: under `GPT2Tokenizer`, SmolLM2 no longer splits digits off first, and needs 13%
more bits for text with numbers.

So the file wins, with one exception. Where the two differ only in the space that goes before a text or after
a special token, transformers is following `legacy` or `add_prefix_space`, which correct older files.
"""

import json
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, TokenizersBackend

from tokenmill.errors import CheckpointError, InvalidRequestError
from tokenmill.json_types import Json
from tokenmill.text.render_process import TemplateLimitError
from tokenmill.text.template import Chat, ChatTemplate

_FIRST_WORD = "Text"


@dataclass(frozen=True)
class CheckpointTokenizer:
    backend: Tokenizer  # What the export ships.
    reference: (
        Tokenizer  # What that has to agree with: the published file, or transformers' correction of it.
    )
    chat_template: str | None
    response_template: Json | None
    special_tokens: dict[str, str]  # By the names that a chat template may use, such as `bos_token`.

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self.backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def render(self, messages: list[Json]) -> str | None:
        """None if there is no template, or it refuses this chat."""
        if not self.chat_template:
            return None
        template = ChatTemplate(self.chat_template, self.special_tokens)
        try:
            return template.render(Chat(messages, add_generation_prompt=False))
        except TemplateLimitError as error:
            raise CheckpointError(
                f"The chat template passed its limit of {error.limit} on a short chat. "
                "Give another with --chat-template."
            ) from None
        except InvalidRequestError:
            return None


def open_tokenizer(folder: Path, chat_template: str | None = None) -> CheckpointTokenizer:
    loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # Without the files that it wants, transformers builds an empty tokenizer and says nothing.
    if not loaded.is_fast or len(loaded) <= len(loaded.added_tokens_decoder):
        raise CheckpointError("The checkpoint has no usable tokenizer. Name one with --tokenizer.")
    reference = _reference(folder, loaded)
    template = chat_template or loaded.chat_template
    tokenizer = CheckpointTokenizer(
        _completed(reference, loaded.backend_tokenizer),
        reference,
        template.get("default") if isinstance(template, dict) else template,
        getattr(loaded, "response_template", None),
        {name: token for name, token in loaded.special_tokens_map.items() if isinstance(token, str)},
    )
    tokenizer.render([{"role": "user", "content": "Hello"}])  # A runaway template fails before the long work.
    return tokenizer


def awkward_texts() -> list[str]:
    """Texts on which tokenizers that share a vocabulary differ."""
    return list(json.loads((files("tokenmill.exporter.verify") / "texts/awkward.json").read_bytes()))


def edge_texts(tokenizer: Tokenizer) -> list[str]:
    """The places where a tokenizer may add a space: at the start, and after a special token."""
    special = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
    return ["a", " a", "  a", *(f"a{token}a {token} a{token}\na" for token in special[:3])]


def _reference(folder: Path, loaded: Any) -> Tokenizer:
    rebuilt = _for_inference(loaded.backend_tokenizer)
    if type(loaded) is TokenizersBackend or not (folder / "tokenizer.json").is_file():
        return rebuilt
    # This class rebuilds nothing, but still applies the config's added tokens and its `fix_mistral_regex`.
    published = _for_inference(TokenizersBackend.from_pretrained(folder).backend_tokenizer)
    config = folder / "tokenizer_config.json"
    # Without this setting, a different first word is only the class's default, and no correction.
    sets_prefix = config.is_file() and json.loads(config.read_bytes()).get("add_prefix_space") is not None

    def body(tokenizer: Tokenizer, text: str) -> list[str]:
        skipped = len(_pieces(tokenizer, _FIRST_WORD)) if sets_prefix else 0
        return _pieces(tokenizer, f"{_FIRST_WORD}\n{text}")[skipped:]

    same_bodies = all(body(rebuilt, text) == body(published, text) for text in awkward_texts())
    same_edges = all(_pieces(rebuilt, text) == _pieces(published, text) for text in edge_texts(published))
    return rebuilt if same_bodies and not same_edges else published


def _completed(reference: Tokenizer, rebuilt: Tokenizer) -> Tokenizer:
    """Where the files are silent, the class knows which tokens are special, and which go around a text."""
    tokenizer = Tokenizer.from_str(reference.to_str())
    flagged = {token.content for token in reference.get_added_tokens_decoder().values() if token.special}
    special = [token for token in rebuilt.get_added_tokens_decoder().values() if token.special]
    # Its defaults also name tokens that this vocabulary, and so the model, never had.
    known = [token for token in special if reference.token_to_id(token.content) is not None]
    tokenizer.add_special_tokens([token for token in known if token.content not in flagged])
    tokenizer.post_processor = rebuilt.post_processor
    return tokenizer


def _pieces(tokenizer: Tokenizer, text: str) -> list[str]:
    return list(tokenizer.encode(text, add_special_tokens=False).tokens)


def _for_inference(tokenizer: Tokenizer) -> Tokenizer:
    """Training scripts leave these set. They would cut, pad or randomly split prompts."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    return tokenizer
