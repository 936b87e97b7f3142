"""How a service runs its models. The command line's flags and the Python API's keywords both end here."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Settings:
    threads: int | None = None  # The cores that the container allows.
    provider: Literal["auto", "cpu", "cuda"] = "auto"
    max_batch: int = 32
    max_queue: int = 256
    queue_timeout: float = 300
    max_context: int | None = None  # The model's own.
    kv_cache_mb: int | None = None  # A share of the memory that the container allows, or that the GPU has.
    prefix_cache: bool = True
    speculation: bool = True
