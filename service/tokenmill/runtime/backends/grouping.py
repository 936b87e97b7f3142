"""For layouts whose batches are rectangles: splits a step into batches, and joins their logits."""

from collections import defaultdict
from collections.abc import Callable, Hashable

import numpy as np
from numpy.typing import NDArray

from tokenmill.runtime.runner import Logits, Span


def run_in_groups(
    spans: list[Span],
    key: Callable[[Span], Hashable],
    run: Callable[[list[Span]], NDArray[np.floating]],
) -> Logits:
    """`run` takes spans with one key, and gives logits `[span, last tokens, vocabulary]`."""
    groups = defaultdict(list)
    for span in spans:
        groups[key(span)].append(span)
    found = {
        span.row: logits[len(logits) - span.logits :]
        for group in groups.values()
        for span, logits in zip(group, run(group), strict=True)
    }
    return np.concatenate([found[span.row] for span in spans], dtype=np.float32)
