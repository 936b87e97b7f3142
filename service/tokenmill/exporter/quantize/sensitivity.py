"""Finds the matmuls that rounding harms most, and the plans that spare them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial

import torch
from torch import Tensor, nn

from tokenmill.exporter.load.checkpoint import Checkpoint, Projection
from tokenmill.exporter.quantize.rotation import quantize, rotate
from tokenmill.exporter.verify.reference import Passage, joined, kl_divergence
from tokenmill.kernels.formats import INT8_RANGE
from tokenmill.store.manifest import PrecisionPlan

_PROBE_TOKENS = 12
_PROBES_PER_PASS = 64
_LOUD_MATMULS = 4
_INT4_PROBE_TOKENS = 32
_INT4_LARGEST = 9  # Even steps up to this are about as coarse as the 16 levels.
_SPARED_SHARE = 0.05  # Of all weights. They add about 4% to the size.


def int8_plans(checkpoint: Checkpoint, sample: list[Passage]) -> Iterator[PrecisionPlan]:
    """Plans from the fastest to the most exact. All but the first cost a measurement, so ask lazily."""
    yield PrecisionPlan()
    damage = _damage(checkpoint, torch.tensor([joined(sample, _PROBE_TOKENS)]))
    for share in (0.3, 0.6, 0.8, 0.95):
        yield PrecisionPlan(in_float=_worst(damage, share))
    yield PrecisionPlan(in_float=frozenset(checkpoint.projections))


def int4_plan(checkpoint: Checkpoint, sample: list[Passage], inputs: Mapping[str, Tensor]) -> PrecisionPlan:
    """8 bits stay in the head, the values, the matmuls with the largest inputs, and the most sensitive."""
    loudest = frozenset(sorted(inputs, key=lambda name: -inputs[name].abs().max().item())[:_LOUD_MATMULS])
    head = checkpoint.model.get_output_embeddings()
    spared = {
        name
        for name, part in checkpoint.projections.items()
        if part.module is head or name.endswith("v_proj")
    }
    damage = _damage(checkpoint, torch.tensor([joined(sample, _INT4_PROBE_TOKENS)]), _INT4_LARGEST)
    sizes = {name: part.weight.numel() for name, part in checkpoint.projections.items()}
    room = _SPARED_SHARE * sum(sizes.values())
    for name in sorted(damage, key=lambda name: -damage[name] / sizes[name]):
        if name not in loudest | spared and sizes[name] <= room:
            spared.add(name)
            room -= sizes[name]
    return PrecisionPlan(in_int8=loudest | spared)


@contextmanager
def recording_inputs(checkpoint: Checkpoint, wanted: bool) -> Iterator[dict[str, Tensor]]:
    """On exit, the dict holds what each linear layer was given meanwhile, as `[tokens, inputs]`."""
    seen: dict[str, list[Tensor]] = {name: [] for name in checkpoint.modules}
    # Layers that share an input share its copy.
    narrowed = lru_cache(1)(lambda x: x.flatten(0, -2).bfloat16())
    samples: dict[str, Tensor] = {}
    with ExitStack() as hooks:
        for name, module in checkpoint.modules.items() if wanted else ():
            record = partial(lambda found, _, inputs: found.append(narrowed(inputs[0])), seen[name])
            hooks.enter_context(module.register_forward_pre_hook(record))
        yield samples
    concatenated = lru_cache(1)(lambda *pieces: torch.cat(pieces))
    for name in list(seen):
        if pieces := seen.pop(name):
            samples[name] = concatenated(*pieces)


def _worst(damage: dict[str, float], share: float) -> frozenset[str]:
    """The fewest layers that together do this share of the damage."""
    chosen, remaining = set(), share * sum(damage.values())
    for name in sorted(damage, key=damage.__getitem__, reverse=True):
        if remaining <= 0:
            break
        chosen.add(name)
        remaining -= damage[name]
    return frozenset(chosen)


@torch.no_grad()
def _damage(checkpoint: Checkpoint, probe: Tensor, largest: int = INT8_RANGE) -> dict[str, float]:
    """KL with one layer alone rounded, for each layer. Copies of the probe in one batch test many at once.

    Position 0 has a cure of its own, so it does not count.
    """
    names, damage = list(checkpoint.modules), dict[str, float]()
    scored = probe.shape[1] - 1
    for first in range(0, len(names), _PROBES_PER_PASS):
        group = names[first : first + _PROBES_PER_PASS]
        copies = len(group) + 1  # The last one stays exact.
        with ExitStack() as hooks:
            for copy, name in enumerate(group):
                projection = checkpoint.projections[name]
                hook = partial(_round_one_copy, projection, largest, copy, copies)
                hooks.enter_context(checkpoint.modules[name].register_forward_hook(hook))
            output = checkpoint.model(probe.repeat(copies, 1), use_cache=False, logits_to_keep=scored)
        *rounded, exact = output.logits.chunk(copies)
        damage |= {
            name: kl_divergence(exact, kl).mean().item() for name, kl in zip(group, rounded, strict=True)
        }
    return damage


def _round_one_copy(
    projection: Projection,
    largest: int,
    copy: int,
    copies: int,
    _: nn.Module,
    inputs: tuple[Tensor],
    output: Tensor,
) -> None:
    x = quantize(rotate(inputs[0].chunk(copies)[copy])).restored()
    weight = quantize(rotate(projection.weight.float()), largest).restored()
    bias = None if projection.bias is None else projection.bias.float()
    output.chunk(copies)[copy].copy_(nn.functional.linear(x, weight, bias))
