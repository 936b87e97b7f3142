"""The texts that an export is measured on, and transformers' own logits for them."""

import json
import random
from dataclasses import dataclass, replace
from importlib.resources import files
from itertools import chain, cycle, islice
from typing import Literal

import torch
from torch import Tensor

from tokenmill.exporter.load.checkpoint import Checkpoint
from tokenmill.exporter.load.context import Reach
from tokenmill.exporter.load.tokenizer import CheckpointTokenizer
from tokenmill.json_types import Json

PAST_THE_WINDOW, LONG_CONTEXT = "past the window", "long context"
PAST_WINDOW = 128  # How far past a sliding window the check goes.


@dataclass(frozen=True)
class Passage:
    tokens: list[int]
    logits: Tensor  # For the last positions, which are usually all of them.
    part: str | None = None  # Its name in the report, if it has a gate of its own.

    @property
    def first_scored(self) -> int:
        return len(self.tokens) - len(self.logits)


def passages(checkpoint: Checkpoint, purpose: Literal["tune", "check"], context: int) -> list[Passage]:
    """Precisions are chosen on the "tune" texts, so that the "check" texts are new to the export."""
    texts = _texts(checkpoint.tokenizer, purpose) if checkpoint.tokenizer else _random_texts(purpose)
    # Folded into the model's vocabulary, which random texts and a tokenizer from elsewhere may exceed.
    texts = [[token % checkpoint.config.vocab_size for token in text] for text in texts]
    pieces = [text[start : start + context] for text in texts for start in range(0, len(text), context)]
    return [_score(checkpoint, piece, len(piece)) for piece in pieces]


def check_sample(checkpoint: Checkpoint, reach: Reach) -> list[Passage]:
    sample = passages(checkpoint, "check", reach.context)
    if reach.window:
        tokens = joined(sample, min(reach.window + PAST_WINDOW, reach.context))
        sample.append(replace(_score(checkpoint, tokens, len(tokens) - reach.window), part=PAST_THE_WINDOW))
    return sample


def joined(sample: list[Passage], length: int) -> list[int]:
    return list(islice(cycle(chain.from_iterable(passage.tokens for passage in sample)), length))


def kl_divergence(reference: Tensor, logits: Tensor) -> Tensor:
    """Per position, in nats."""
    expected = reference.log_softmax(dim=-1)
    return (expected.exp() * (expected - logits.log_softmax(dim=-1))).sum(dim=-1).clamp_min(0)


@torch.no_grad()
def _score(checkpoint: Checkpoint, tokens: list[int], last: int) -> Passage:
    output = checkpoint.model(torch.tensor([tokens]), use_cache=False, logits_to_keep=last)
    return Passage(tokens, output.logits[0, -last:])


def _texts(tokenizer: CheckpointTokenizer, purpose: str) -> list[list[int]]:
    folder = files("tokenmill.exporter.verify") / "texts" / purpose
    texts = [
        tokenizer.encode((folder / name).read_text(encoding="utf-8")) for name in ("prose.txt", "code.txt")
    ]
    return texts + [
        _chat_tokens(tokenizer, chat) for chat in json.loads((folder / "chats.json").read_bytes())
    ]


def _random_texts(purpose: str) -> list[list[int]]:
    choose = random.Random(purpose)
    return [choose.choices(range(2**20), k=length) for length in (700, 600, 300, 250, 150)]


def _chat_tokens(tokenizer: CheckpointTokenizer, chat: list[Json]) -> list[int]:
    if rendered := tokenizer.render(chat):
        return tokenizer.encode(rendered, add_special_tokens=False)
    return tokenizer.encode("\n\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in chat))
