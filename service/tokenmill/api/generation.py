"""The routes that any client may call."""

from importlib.metadata import version

from fastapi import APIRouter, Response

from tokenmill.api.bodies import JsonRoute
from tokenmill.api.generated import Encoded, Generated
from tokenmill.json_types import Json
from tokenmill.protocols.anthropic import CountBody, MessagesBody
from tokenmill.protocols.chat import ChatBody
from tokenmill.protocols.completions import CompletionBody
from tokenmill.protocols.responses import ResponsesBody
from tokenmill.protocols.tgi import TgiBody, TgiRootBody
from tokenmill.protocols.tokens import DetokenizeBody, TokenizeBody
from tokenmill.serving.fair_pool import FairPool
from tokenmill.serving.model import Model
from tokenmill.serving.request import MOST_STOPS
from tokenmill.serving.service import Service


def generation_routes(service: Service) -> APIRouter:
    router = APIRouter(route_class=JsonRoute)
    writers = FairPool(1, "write")  # For large replies. A second thread would only compete for the GIL.

    @router.post("/v1/completions", tags=["OpenAI"])
    async def complete(body: CompletionBody) -> Response:
        return Generated(service, writers, body)

    @router.post("/v1/chat/completions", tags=["OpenAI"])
    async def chat(body: ChatBody) -> Response:
        return Generated(service, writers, body)

    @router.post("/v1/responses", tags=["OpenAI"])
    async def respond(body: ResponsesBody) -> Response:
        return Generated(service, writers, body)

    @router.get("/v1/models", tags=["OpenAI"])
    async def list_models() -> Json:
        return {
            "object": "list",
            "data": [_listing(model, name) for model in service.models for name in model.names],
        }

    @router.get("/v1/models/{name:path}", tags=["OpenAI"])
    async def describe_model(name: str) -> Json:
        return _listing(service.model(name), name)

    @router.post("/v1/messages", tags=["Anthropic"])
    async def message(body: MessagesBody) -> Response:
        return Generated(service, writers, body)

    @router.post("/v1/messages/count_tokens", tags=["Anthropic"])
    async def count_tokens(body: CountBody) -> Response:
        return Encoded(
            service, body.model, lambda encoder: {"input_tokens": len(encoder.tokenize(body.chat()))}
        )

    @router.post("/", tags=["TGI"])
    async def generate_or_stream(body: TgiRootBody) -> Response:
        return Generated(service, writers, body)

    @router.post("/generate", tags=["TGI"])
    async def generate(body: TgiBody) -> Response:
        return Generated(service, writers, body)

    @router.post("/generate_stream", tags=["TGI"])
    async def generate_stream(body: TgiBody) -> Response:
        return Generated(service, writers, body.model_copy(update={"stream": True}))

    @router.get("/info", tags=["TGI"])
    async def info() -> Json:
        model = service.model(None)
        return {
            "model_id": model.name,
            "model_sha": model.spec.commit,
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": service.admission.places(model),
            "max_best_of": 1,
            "max_stop_sequences": MOST_STOPS,
            "max_input_tokens": model.context - 1,
            "max_total_tokens": model.context,
            "router": "tokenmill",
            "version": version("tokenmill"),
        }

    @router.post("/tokenize", tags=["Tokens"])
    async def tokenize(body: TokenizeBody) -> Response:
        return Encoded(service, body.model, body.answer)

    @router.post("/detokenize", tags=["Tokens"])
    async def detokenize(body: DetokenizeBody) -> Response:
        return Encoded(service, body.model, body.answer)

    return router


def _listing(model: Model, name: str) -> Json:
    checked = model.spec.verification
    return {
        "id": name,
        "object": "model",
        "created": model.spec.created,
        "owned_by": "tokenmill",
        "max_model_len": model.context,
        "precision": model.spec.precision,
        "repeatable": model.limits.repeatable,
        "repeatable_across_cpus": model.limits.repeatable and bool(checked and checked.same_on_any_cpu),
        "chat": model.encoder.chat_template is not None,
    }
