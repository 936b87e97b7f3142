"""Sampling arithmetic for the graph of the blocks layout's head, so that a chip returns only candidates."""

import torch
from torch import Tensor

TOP_K = 50
LEAST_KEPT = 5


def sample(
    logits: Tensor, seen: Tensor, penalty: Tensor, temperature: Tensor, top_p: Tensor
) -> tuple[Tensor, Tensor]:
    """Each position's best tokens, best first, and their probabilities: 0 for those that top-p drops.

    `seen` lists each position's own history. Repeating a token, to fill the row, changes nothing.
    """
    scores = logits.gather(1, seen)
    penalized = logits.scatter(1, seen, torch.where(scores < 0, scores * penalty, scores / penalty))
    best, candidates = penalized.topk(min(TOP_K, logits.shape[1]))
    probabilities = (best / temperature).softmax(dim=-1)
    before = probabilities.cumsum(dim=-1) - probabilities
    kept = probabilities * ((before < top_p) | (torch.arange(best.shape[1]) < LEAST_KEPT))
    return candidates, kept / kept.sum(dim=-1, keepdim=True)
