"""The one request type that every protocol translates to."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from tokenmill.text.template import Chat

MOST_STOPS = 32
LONGEST_STOP = 256


def _as_list(stop: object) -> object:
    return [stop] if isinstance(stop, str) else stop


Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]],
    Field(max_length=MOST_STOPS),
    BeforeValidator(_as_list, json_schema_input_type=str | list[str]),
]


class Options(BaseModel):
    """None leaves an option to the checkpoint's generation defaults."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: int | None = Field(None, ge=-1, description="0 or -1 keeps every token.")
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops | None = None
    ignore_eos: bool | None = None


@dataclass(frozen=True)
class Request:
    model: str | None  # None asks for the first model.
    prompt: str | Chat
    options: Options
    max_tokens_field: str = "max_tokens"  # What the client calls it, for error messages.
    default_max_tokens: int | None = None  # None runs to the end of the context.
