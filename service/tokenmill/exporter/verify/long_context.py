"""A passage long enough for a rounded cache to show its faults, which short ones hide."""

import torch
from transformers import DynamicCache

from tokenmill.exporter.load.checkpoint import Checkpoint
from tokenmill.exporter.verify.reference import LONG_CONTEXT, Passage, joined

_SCORED = 256
_LENGTH = 4000 + _SCORED
_SHORT_CONTEXT = 1024  # About what the other passages reach.
_EAGER_CHUNK = 512  # Eager attention holds a score for each head, query and key.


@torch.no_grad()
def long_passage(checkpoint: Checkpoint, texts: list[Passage], context: int) -> list[Passage]:
    """One or none."""
    if context <= _SHORT_CONTEXT:
        return []
    model, tokens = checkpoint.model, joined(texts, min(_LENGTH, context))
    # torch's fused attention is several times faster, but transformers drops a softcap there.
    if model._supports_sdpa and not getattr(checkpoint.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("sdpa")
        output = model(torch.tensor([tokens]), use_cache=False, logits_to_keep=_SCORED)
        model.set_attn_implementation("eager")
    else:
        cache, ids = DynamicCache(config=model.config), torch.tensor([tokens])
        for chunk in ids[:, :-_SCORED].split(_EAGER_CHUNK, dim=1):
            model(chunk, cache=cache, use_cache=True, logits_to_keep=1)
        output = model(ids[:, -_SCORED:], cache=cache, use_cache=True)
    return [Passage(tokens, output.logits[0], LONG_CONTEXT)]
