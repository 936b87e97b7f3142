"""How long a context an export can vouch for."""

from dataclasses import dataclass
from typing import Any

from tokenmill.errors import ExportError

_LONGEST_CHECKED_WINDOW = 4096
_LONGEST_CONTEXT = 2**18  # The rotary tables hold every position.


@dataclass(frozen=True)
class Reach:
    context: int
    window: int | None  # A sliding window inside the context, which the check has to go past.


def reach_of(config: Any, asked: int | None) -> Reach:
    """The model's context, capped where it starts to act in a way that the graph cannot or may not follow."""
    context = getattr(config, "max_position_embeddings", None)
    if not context or context < 0:
        raise ExportError(f"A {config.model_type!r} model is not supported: it states no context length.")
    caps = [context, asked, _LONGEST_CONTEXT, getattr(config, "attention_chunk_size", None)]

    # LongRoPE changes the angles of earlier positions once a text is long enough, which a cache cannot.
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *rope.values()):
        if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
            caps.append(settings["original_max_position_embeddings"])

    window = getattr(config, "sliding_window", None)
    if window and window > _LONGEST_CHECKED_WINDOW:
        caps.append(window)
    context = min(cap for cap in caps if cap)
    return Reach(context, window if window and window < context else None)
