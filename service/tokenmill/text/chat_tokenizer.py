"""Tokenizes a rendered chat so that only the template's own control tokens become control tokens."""

import secrets
from functools import cached_property
from itertools import pairwise

import tokenizers
from tokenizers import AddedToken

from tokenmill.errors import InvalidRequestError
from tokenmill.text.control_tokens import is_control, marks_for
from tokenmill.text.marks import ChatText, OwnToken
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer


class ChatTokenizer:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        self._control = {
            id: token for id, token in tokenizer.added.items() if is_control(token, template.source)
        }
        self._ids = {token.content: id for id, token in self._control.items()}
        self.marks = marks_for(template, self._control.values())

    def encode(self, chat: ChatText, add_special_tokens: bool) -> list[int]:
        ids = self._tokenizer.encode(chat.text, add_special_tokens)
        if [id for id in ids if id in self._control] == [self._ids[token.content] for token in chat.own]:
            return ids
        found, own = self._control_tokens_in(chat.text), set(chat.own)
        if found <= own:
            return ids
        # The tokenizer finds a normalized token only in some surroundings. Where it did not, it stays text.
        kept = [t for t in chat.own if t in found or not self._control[self._ids[t.content]].normalized]
        return self._strict.encode(ChatText(chat.text, kept), add_special_tokens)

    def _control_tokens_in(self, text: str) -> set[OwnToken]:
        """One that only the normalizer made, from other characters, has the start -1."""
        encoding = self._tokenizer.backend.encode_batch([text], add_special_tokens=False)[0]
        return {
            OwnToken(text.find(token.content, start, end), token.content)
            for id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
            if (token := self._control.get(id))
        }

    @cached_property
    def _strict(self) -> "_StrictTokenizer":
        return _StrictTokenizer(self._tokenizer, self._control, self.marks.tokens)


class _StrictTokenizer:
    """The same tokenizer, except that it knows control tokens only under secret names.

    Encoding the text between control tokens piece by piece would be simpler, but each piece would start like
    a new text: SentencePiece would put a space before it, and `lstrip` and `rstrip` would be lost.
    """

    def __init__(self, tokenizer: Tokenizer, control: dict[int, AddedToken], own: tuple[str, ...]) -> None:
        original, self._control, self._secret = tokenizer.backend, control, secrets.token_hex(16)
        self._backend = tokenizers.Tokenizer(original.model)  # Shares the vocabulary, and copies nothing.
        self._backend.normalizer = original.normalizer
        self._backend.pre_tokenizer = original.pre_tokenizer
        self._backend.post_processor = original.post_processor
        added = {id: token for id, token in tokenizer.added.items() if id not in control}
        added |= {id: self._renamed(token) for id, token in control.items() if token.content in own}
        self._backend.add_tokens(list(added.values()))
        self._original_ids = {self._backend.token_to_id(token.content): id for id, token in added.items()}

    def encode(self, chat: ChatText, add_special_tokens: bool) -> list[int]:
        ends = [token.start + len(token.content) for token in chat.own]
        text = self._secret.join(chat.text[start:end] for start, end in pairwise([0, *ends, None]))
        encoding = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        ids, renamed = [], 0
        for id, span, around in zip(
            encoding.ids, encoding.offsets, encoding.special_tokens_mask, strict=True
        ):
            if around:  # From the post-processor, which knows the original ids.
                ids.append(id)
            elif id in self._original_ids:
                ids.append(self._original_ids[id])
                renamed += ids[-1] in self._control
            elif id in self._control:
                ids += self._spelt_out(id, text[slice(*span)])
            else:
                ids.append(id)
        if renamed != len(chat.own):  # Otherwise the secret would be in the prompt, as text.
            raise InvalidRequestError(
                "messages", "holds a control token that this tokenizer cannot keep as text."
            )
        return ids

    def _renamed(self, token: AddedToken) -> AddedToken:
        name = token.content + self._secret
        return AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)

    def _spelt_out(self, id: int, text: str) -> list[int]:
        """A Unigram vocabulary, and some of BPE, reach a control token from plain text too."""
        content, normalizer = self._control[id].content, self._backend.normalizer
        if content not in (normalizer.normalize_str(text) if normalizer else text):
            return [id]  # It is `<unk>`, for characters that the vocabulary lacks.
        return [piece.id for character in content for piece in self._backend.model.tokenize(character)]
