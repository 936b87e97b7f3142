"""Which models are served, and under which names."""

import threading
from pathlib import Path

from tokenmill.errors import ConflictError, NotFoundError, NotReadyError
from tokenmill.serving.model import Model


class Registry:
    def __init__(self) -> None:
        self.models: list[Model] = []  # Replaced whole, so that any thread may read it.
        self.leaving: list[Model] = []  # Withdrawn, but still finishing their requests.
        self.changing = threading.RLock()  # Held through a whole load, so never taken on the event loop.

    def get(self, name: str | None) -> Model:
        """None asks for the first model."""
        for model in self.models:
            if name is None or name in model.names:
                return model
        if name is None:
            raise NotReadyError("No model is loaded.")
        served = ", ".join(served for model in self.models for served in model.names) or "none"
        raise NotFoundError("model", f"{name[:200]!a} is not served here. These are: {served}.")

    def served_from(self, folder: Path, or_leaving: bool = False) -> Model | None:
        models = self.models + self.leaving if or_leaving else self.models
        return next((model for model in models if _same_folder(model.spec.folder, folder)), None)

    def check_free(self, names: tuple[str, ...]) -> None:
        if taken := [name for model in self.models for name in model.names if name in names]:
            raise ConflictError(f"A model named {taken[0]!r} is already being served.")

    def add(self, model: Model) -> None:
        self.models = [*self.models, model]

    def withdraw(self, name: str) -> Model | None:
        """A model leaves with its primary name, and its aliases go too. An alias goes alone."""
        with self.changing:
            model = self.get(name)
            if name != model.name:
                model.names = tuple(other for other in model.names if other != name)
                return None
            self.leaving.append(model)
            self.models = [other for other in self.models if other is not model]
            return model


def _same_folder(served: Path, other: Path) -> bool:
    try:
        return served.samefile(other)
    except OSError:  # A model goes on being served after its folder has been moved or deleted.
        return False
