"""Checks a graph against transformers, through the runner and the cache that will serve it."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, cycle

import torch
from torch import Tensor

from tokenmill.cache.driver import Driver
from tokenmill.errors import ExportError
from tokenmill.exporter.verify.reference import LONG_CONTEXT, PAST_THE_WINDOW, Passage, joined, kl_divergence
from tokenmill.runtime.runner import Limits, Span
from tokenmill.store.manifest import Agreement, Verification
from tokenmill.store.options import Precision

ROWS = 4
FP32_LOGIT_GATE = 1e-3
KL_GATES = {"fp16": 1e-3, "int8": 0.02, "int4": 0.15}

_HUGE = 1e9  # Stands for an error that is not finite.
_LATE = range(256, 512)  # The positions that llama.cpp reports.


def verify(runner: Driver, sample: list[Passage], precision: Precision, same_bits: bool) -> Verification:
    """`same_bits` also finds out whether different schedules give the same logits."""
    parts = measure(runner, sample)
    gate = (
        f"logits within {FP32_LOGIT_GATE}" if precision == "fp32" else f"mean KL under {KL_GATES[precision]}"
    )
    repeatable = same_bits and _is_repeatable(runner, joined(sample, min(1100, runner.limits.context)))
    return Verification(gate=gate, overall=parts.pop("overall"), parts=parts, repeatable=repeatable)


def enforce_gate(verification: Verification, precision: Precision) -> None:
    gated = {name: verification.parts.get(name) for name in (PAST_THE_WINDOW, LONG_CONTEXT)}
    for name, found in {"overall": verification.overall, **gated}.items():
        if found and not _passes(found, precision):
            raise ExportError(
                f"The export does not match transformers ({name}): the gate for {precision} is "
                f"{verification.gate}, but logits differ by up to {found.max_logit_difference:.3g} "
                f"and mean KL is {found.mean_kl:.3g}."
            )


def measure(runner: Driver, sample: list[Passage]) -> dict[str, Agreement]:
    """Agreement over all positions, over each kind of step, and over positions of special interest."""
    found: dict[str, list[Tensor]] = defaultdict(list)
    groups = (sample[first : first + ROWS] for first in range(0, len(sample), ROWS))
    for step in chain.from_iterable(_schedule(runner.limits, group) for group in groups):
        logits = torch.from_numpy(runner.run(step.spans)).split([span.logits for span in step.spans])
        for span, passage, actual in zip(step.spans, step.passages, logits, strict=True):
            positions = torch.arange(span.end - span.logits, span.end)
            errors = _errors(passage.logits[positions - passage.first_scored], actual)
            for name in ("overall", passage.part or step.kind):
                found[name].append(errors)
            found["position 0"].append(errors[positions == 0])
            found["late positions"].append(errors[(positions >= _LATE.start) & (positions < _LATE.stop)])
    tables = {name: torch.cat(errors) for name, errors in found.items()}
    return {name: _summary(table) for name, table in tables.items() if len(table)}


def _passes(found: Agreement, precision: Precision) -> bool:
    return (
        found.max_logit_difference <= FP32_LOGIT_GATE
        if precision == "fp32"
        else found.mean_kl < KL_GATES[precision]
    )


def _errors(expected: Tensor, actual: Tensor) -> Tensor:
    # A shift of all of a position's logits changes no probability, and is not a stable quantity:
    # on gpt2, transformers' own eager and sdpa attention disagree about it by 0.006.
    difference = actual - expected
    difference -= difference.mean(dim=-1, keepdim=True)
    difference.nan_to_num_(nan=_HUGE, posinf=_HUGE, neginf=_HUGE)
    kl = kl_divergence(expected, actual).nan_to_num_(nan=_HUGE, posinf=_HUGE)
    same_top = actual.argmax(dim=-1) == expected.argmax(dim=-1)
    return torch.stack([difference.abs().amax(dim=-1), kl, same_top], dim=1)


def _summary(errors: Tensor) -> Agreement:
    difference, kl, same_top = errors.T
    return Agreement(
        positions=len(errors),
        max_logit_difference=difference.max().item(),
        mean_kl=kl.mean().item(),
        same_top_token=same_top.mean().item(),
    )


@dataclass(frozen=True)
class _Step:
    kind: str
    spans: list[Span]
    passages: list[Passage]


def _schedule(limits: Limits, group: list[Passage]) -> Iterator[_Step]:
    """Each passage is prefilled in chunks, decoded alone, and finished in a batch with the others."""
    done = [0] * len(group)

    def step(kind: str, sizes: dict[int, int]) -> _Step:
        spans = []
        for row, size in sizes.items():
            tokens = group[row].tokens[done[row] : done[row] + size]
            scored = max(0, min(len(tokens), done[row] + len(tokens) - group[row].first_scored))
            spans.append(Span(row, done[row], tokens, scored))
            done[row] += len(tokens)
        return _Step(kind, spans, [group[row] for row in sizes])

    for row, passage in enumerate(group):
        prompt = max(1, len(passage.tokens) - 48 - row)
        for size in _cut(prompt, [min(size, limits.max_prefill_span) for size in (131, 64, 203)]):
            yield step("chunked prefill" if done[row] else "prefill", {row: size})
        for _ in range(min(4, len(passage.tokens) - done[row])):
            yield step("decode", {row: 1})

    sizes = cycle(min(size, limits.max_decode_span) for size in (1, 3, 1, 8, 2))
    longest = min(limits.max_decode_span + 7, limits.max_prefill_span)
    while rows := [row for row, passage in enumerate(group) if done[row] < len(passage.tokens)]:
        yield step("ragged batch", {row: longest if row == rows[-1] else next(sizes) for row in rows})


def _is_repeatable(runner: Driver, tokens: list[int]) -> bool:
    """Whether a text gives the same bits alone in big chunks, and in small ones beside another row."""
    limits = runner.limits
    digests = []
    for row, pattern in enumerate([[256], [1, 129, 2, 5, 1, 16, 97, 1, 1, 33]]):
        digest, done = hashlib.sha256(), 0
        for index, size in enumerate(
            _cut(len(tokens), [min(size, limits.max_prefill_span) for size in pattern])
        ):
            neighbour = [Span(ROWS - 1, index // 3, tokens[:1], 0)] if row and index % 3 == 0 else []
            digest.update(runner.run([*neighbour, Span(row, done, tokens[done : done + size], size)]).data)
            done += size
        digests.append(digest.digest())
    return digests[0] == digests[1]


def _cut(total: int, pattern: list[int]) -> Iterator[int]:
    for size in cycle(pattern):
        if total <= 0:
            return
        yield min(size, total)
        total -= size
