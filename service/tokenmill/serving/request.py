"""The one request type that every protocol translates to, and its limits."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from tokenmill.engine.grammars.constraint import Constraint
from tokenmill.text.template import Chat

MOST_CHOICES = 2048  # Prompts times `n`.
MOST_N = 128
MOST_STOPS = 32
LONGEST_STOP = 256
MOST_LOGPROBS = 20
MOST_TOOLS = 128
MOST_CALLS = 16


def _as_list(stop: object) -> object:
    return [stop] if isinstance(stop, str) else stop


Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
Stops = Annotated[
    list[Stop],
    Field(max_length=MOST_STOPS, fail_fast=True),
    BeforeValidator(_as_list, json_schema_input_type=Stop | list[Stop]),
]
Count = Annotated[int, Field(ge=0)]
Temperature = Annotated[float, Field(ge=0, le=100)]
TopK = Annotated[int, Field(ge=-1, description="0 or -1 keeps every token.")]
Share = Annotated[float, Field(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
LogitBias = Annotated[
    dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=4096, fail_fast=True)
]
Alternatives = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]


class Options(BaseModel):
    """None leaves an option to the checkpoint's generation defaults."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    n: Annotated[int, Field(ge=1, le=MOST_N)] | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: RepetitionPenalty | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: LogitBias | None = None
    seed: Seed | None = None
    stop: Stops | None = None
    stop_token_ids: Annotated[list[int], Field(max_length=1024, fail_fast=True)] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None


@dataclass(frozen=True)
class ToolChoice:
    """What may be done with a chat's tools."""

    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # The one tool to call.
    parallel: bool = True


Prompt = str | list[int] | Chat


@dataclass(frozen=True)
class Request:
    model: str | None  # None asks for the first model.
    prompts: list[Prompt]
    options: Options
    default_max_tokens: int | None = None  # None runs to the end of the context.
    keep_last_tokens: int | None = None  # Cuts a longer prompt from the left.
    add_special_tokens: bool | None = None  # By default, to text but not to a chat.
    logprobs: int | None = None  # How many alternatives come with each token's logprob.
    score_prompt: bool = False
    constraint: Constraint | None = None
    tool_choice: ToolChoice = ToolChoice()
    scope: Hashable = (
        None  # Whose it is. Requests of one scope share cached tokens, and a share of the queue.
    )
    field_names: Mapping[str, str] = field(default_factory=dict)  # The protocol's names, for error messages.
