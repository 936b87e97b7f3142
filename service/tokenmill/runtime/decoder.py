"""Where the grammars still import `Logits` from."""

from tokenmill.runtime.runner import Logits

__all__ = ["Logits"]
