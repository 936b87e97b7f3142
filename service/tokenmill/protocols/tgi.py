"""Hugging Face's text-generation-inference protocol."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from tokenmill.engine.events import Finish, Token
from tokenmill.engine.grammars.constraint import Constraint
from tokenmill.errors import InvalidRequestError
from tokenmill.json_types import Json
from tokenmill.protocols.base import data_event
from tokenmill.protocols.fields import JsonObject, Strict, Text, example, only
from tokenmill.protocols.problems import Problem
from tokenmill.protocols.shape import check_embedded
from tokenmill.serving import request as limits
from tokenmill.serving.request import Options, Request
from tokenmill.serving.stream import Stream, Update

_SHARED = {"temperature", "top_k", "top_p", "repetition_penalty", "frequency_penalty", "seed", "stop"}


class RegexGrammar(Strict):
    type: Literal["regex"]
    value: Text

    def constraint(self) -> Constraint:
        return Constraint("parameters.grammar", "regex", self.value)


def _parsed_if_text(schema: object) -> object:
    check_embedded([schema], "parameters.grammar")
    return from_json(schema.encode()) if isinstance(schema, str) else schema


class JsonGrammar(Strict):
    type: Literal["json", "json_schema"]
    value: Annotated[JsonObject, BeforeValidator(_parsed_if_text)]

    def constraint(self) -> Constraint:
        schema = self.value.get("schema") if self.type == "json_schema" else None
        return Constraint.of_schema("parameters.grammar", schema if isinstance(schema, dict) else self.value)


class Parameters(Strict):
    max_new_tokens: limits.Count | None = None
    do_sample: bool = False
    temperature: limits.Temperature | None = None
    top_k: limits.TopK | None = None
    top_p: limits.Share | None = None
    repetition_penalty: limits.RepetitionPenalty | None = None
    frequency_penalty: limits.Penalty | None = None
    seed: limits.Seed | None = None
    stop: limits.Stops | None = None
    truncate: int | None = Field(None, ge=1)
    grammar: RegexGrammar | JsonGrammar | None = Field(None, discriminator="type")
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: limits.Alternatives = 0
    best_of: Annotated[Any, only(1)] = None
    typical_p: Annotated[Any, only(1)] = None
    watermark: Annotated[Any, only(False)] = None

    @property
    def samples(self) -> bool:
        """TGI is greedy unless it is asked to sample, or given an option that only sampling has."""
        return (
            self.do_sample or self.temperature not in (None, 1) or bool(self.top_k) or (self.top_p or 1) < 1
        )


class TgiBody(Strict):
    model_config = example(inputs="Once upon a time", parameters={"max_new_tokens": 32})

    inputs: str
    parameters: Parameters = Parameters.model_validate({})
    stream: bool = False

    def request(self) -> Request:
        given = self.parameters
        if given.decoder_input_details and self.stream:
            raise InvalidRequestError("parameters.decoder_input_details", "cannot be used in a stream.")
        options = given.model_dump(include=_SHARED) | ({} if given.samples else {"temperature": 0})
        return Request(
            None,
            [self.inputs],
            Options(**options, max_tokens=given.max_new_tokens),
            default_max_tokens=1024,
            keep_last_tokens=given.truncate,
            logprobs=given.top_n_tokens if self.stream or self.detailed else None,
            score_prompt=given.decoder_input_details,
            constraint=given.grammar.constraint() if given.grammar else None,
            field_names={
                "prompt": "inputs",
                "max_tokens": "parameters.max_new_tokens",
                "stop": "parameters.stop",
            },
        )

    @property
    def detailed(self) -> bool:
        return self.parameters.details or self.parameters.decoder_input_details

    def reply(self, stream: Stream) -> "TgiReply":
        return TgiReply(self, stream)


class TgiRootBody(TgiBody):
    """At `/`, where InferenceClient posts, the answer is a list of one."""

    def reply(self, stream: Stream) -> "TgiReply":
        return TgiReply(self, stream, listed=True)


class TgiReply:
    def __init__(self, body: TgiBody, stream: Stream, listed: bool = False) -> None:
        self._body, self._stream, self._listed = body, stream, listed
        self._tokenizer = stream.model.tokenizer
        self._text = body.inputs if body.parameters.return_full_text else ""
        self._sent = 0

    def whole(self, choices: list[Update]) -> Json | list[Json]:
        (update,) = choices
        answer: Json = {"generated_text": self._text + update.text}
        if self._body.detailed and update.finish:
            answer["details"] = {
                **self._ending(update.finish),
                "prefill": [self._token(token.id, token.logprob) for token in update.prompt],
                "tokens": [self._token(token.id, token.logprob, token.text) for token in update.tokens],
                "top_tokens": [self._top(token) for token in update.tokens if token.top],
            }
        return [answer] if self._listed else answer

    def events(self, update: Update) -> Iterator[bytes]:
        self._text += update.text
        for token in update.tokens:
            self._sent += 1
            finish = update.finish if token is update.tokens[-1] else None
            event = {
                "index": self._sent,
                "token": self._token(token.id, token.logprob, token.text),
                "top_tokens": self._top(token),
                "generated_text": self._text if finish else None,
                "details": self._ending(finish) if finish and self._body.detailed else None,
            }
            yield data_event(event)

    def last_events(self, problem: Problem | None) -> list[bytes]:
        return [data_event(problem.for_tgi())] if problem else []

    def _token(self, id: int, logprob: float | None, text: str | None = None) -> Json:
        text = self._tokenizer.label_of(id) if text is None else text
        return {"id": id, "text": text, "logprob": logprob, "special": id in self._tokenizer.special}

    def _top(self, token: Token) -> list[Json]:
        return [self._token(*candidate) for candidate in token.top]

    def _ending(self, finish: Finish) -> Json:
        stopped = "stop_sequence" if finish.stop_string else "eos_token"
        return {
            "finish_reason": "length" if finish.reason == "length" else stopped,
            "generated_tokens": finish.completion_tokens,
            "input_length": self._stream.usage.prompt_tokens,
            "seed": self._stream.plan.tasks[0].sampling.seed if self._body.parameters.samples else None,
        }
