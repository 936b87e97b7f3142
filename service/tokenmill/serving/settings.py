"""How a service runs its models. The command line's flags and the Python API's keywords both end here."""

from dataclasses import dataclass, field

from tokenmill.machine import allowed_memory


@dataclass(frozen=True)
class Settings:
    max_batch: int = 32
    max_queue: int = 256
    queue_timeout: float = 300
    max_context: int | None = None
    kv_cache_mb: int = field(default_factory=lambda: allowed_memory() // 4 >> 20)
    prefix_cache: bool = True
    speculation: bool = True

    @property
    def cache_bytes(self) -> int:
        return self.kv_cache_mb << 20
