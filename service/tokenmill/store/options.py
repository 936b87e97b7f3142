"""How a checkpoint is to be exported."""

import re
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from tokenmill.errors import InvalidRequestError
from tokenmill.store.layouts import DEFAULT_LAYOUT, LAYOUTS
from tokenmill.store.layouts import Layout as Layout

Precision = Literal["int8", "int4", "fp16", "fp32"]

NEWEST_OPSET = 23
# Settings with which transformers loads code, or reads other files.
_BRINGS_CODE = re.compile(
    r"^_|auto_map|implementation|kernel|custom_|remote_code|quantization|_weights$|_path$"
)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ExportOptions(Record):
    """None leaves an option to the layout."""

    precision: Precision | None = None
    layout: Layout | None = None
    opset: int | None = None
    max_context: int | None = None
    guess_length: int | None = None
    config_overrides: dict[str, Any] = {}  # Nested keys are joined with dots.
    random_weights: bool = False

    def resolved(self, usual_precision: Precision = "int8") -> Self:
        """With every default filled in, so that equal exports have equal options."""
        layout = self.layout or DEFAULT_LAYOUT
        traits = LAYOUTS[layout]
        portable, oldest = traits.portable, traits.oldest_opset
        if portable and self.precision in ("int8", "int4"):
            raise InvalidRequestError(
                "precision", f"is {self.precision}, but {layout} comes in fp32 and fp16."
            )
        if self.opset is not None and not portable:
            raise InvalidRequestError("opset", "is only for the dynamic, static and blocks layouts.")
        if self.opset is not None and oldest and not oldest <= self.opset <= NEWEST_OPSET:
            raise InvalidRequestError(
                "opset", f"is {self.opset}, but {layout} takes {oldest} to {NEWEST_OPSET}."
            )
        if self.guess_length is not None and not (traits.guess_length and 1 <= self.guess_length <= 64):
            raise InvalidRequestError("guess_length", "is from 1 to 64, and only for the blocks layout.")
        if self.max_context is not None and self.max_context < (least := 16 + (self.guess_length or 0)):
            raise InvalidRequestError("max_context", f"is {self.max_context}, but the least is {least}.")
        _check_overrides(self.config_overrides)
        defaults = {
            "layout": layout,
            "precision": "fp32" if portable else usual_precision,
            "opset": 18 if portable else None,
            "max_context": traits.max_context,
            "guess_length": traits.guess_length,
        }
        return self.model_copy(
            update={name: getattr(self, name) or value for name, value in defaults.items()}
        )


def _check_overrides(value: Any) -> None:
    if isinstance(value, dict):
        for key in value:
            if any(_BRINGS_CODE.search(part) for part in key.split(".")):
                raise InvalidRequestError(
                    "config_overrides", f"may not set {key[:80]!a}, which can load code."
                )
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_overrides(inner)
