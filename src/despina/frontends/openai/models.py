"""GET /v1/models, and the routes that load and unload a model."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from despina.core.errors import Code, ServingError, quote
from despina.core.signature import Signature
from despina.engine.inference.context import TRUSTED_CONTEXT
from despina.frontends.openai.body import OpenAiBody
from despina.frontends.openai.embeddings import makes_embeddings
from despina.frontends.openai.exchange import OpenAiRequests
from despina.frontends.openai.rerank import is_reranker
from despina.repository.config.to_json import to_config
from despina.repository.definition import ConfigOptions, read_written_config
from despina.repository.layout import ModelDirectory

Json = dict[str, Any]


async def list_models(name: str, exchange: OpenAiRequests, body: OpenAiBody) -> Json:
    """Answers with the models that some route can serve or, given a `name`, with that one. It loads none."""
    engine, wanted = exchange.engine, name.rpartition("/")[2]
    served = engine.served_models(exchange.context)
    ids: dict[str, float] = {}
    unloaded: list[tuple[str, ModelDirectory]] = []
    for record in engine.registry:
        if record.is_private or record.name not in served:
            continue
        if not (model := record.default_model):
            unloaded += [(record.name, record.directories[0])] if not name or wanted == record.name else []
        elif _has_route(model.signature):
            loras = model.chat.loras if model.chat else ()
            names = [record.name, *(record.name + engine.options.chat.lora_separator + each for each in loras)]
            ids |= dict.fromkeys(names, served[record.name])
    if unloaded:
        ids |= await asyncio.to_thread(lambda: dict.fromkeys(_may_have_routes(unloaded, engine.options.config), 0))
    if not name:
        return {"object": "list", "data": [_describe(id, ids[id]) for id in sorted(ids)]}
    if id := next((each for each in (name, wanted) if each in ids), None):
        return _describe(id, ids[id])
    raise ServingError(Code.NOT_FOUND, f"unknown model {quote(name)}; /v1/models lists those that these routes serve")


async def load_model(name: str, exchange: OpenAiRequests, body: OpenAiBody) -> Json:
    body.refuse_rest()
    await exchange.engine.load(exchange.context, name)
    return _describe(name, exchange.engine.served_models(TRUSTED_CONTEXT).get(name, 0))


async def unload_model(name: str, exchange: OpenAiRequests, body: OpenAiBody) -> Json:
    body.refuse_rest()
    await exchange.engine.unload(exchange.context, name)
    return {"status": "success", "model": name}


def _describe(id: str, created: float) -> Json:
    return {"id": id, "object": "model", "created": int(created), "owned_by": "despina"}


def _has_route(signature: Signature) -> bool:
    """Returns whether a model completes text, transcribes, reranks or embeds."""
    inputs, outputs = signature.inputs, signature.outputs
    if "text_output" in outputs and inputs.keys() & {"text_input", "messages", "audio"}:
        return True
    return is_reranker(signature) or makes_embeddings(signature)


def _may_have_routes(models: Sequence[tuple[str, ModelDirectory]], options: ConfigOptions) -> Iterator[str]:
    """Yields those of the unloaded models whose written configs do not rule every route out."""
    for name, directory in models:
        with contextlib.suppress(ServingError, KeyError):  # it is still in an object store, or lacks a datatype
            signature = Signature.from_config(to_config(read_written_config(directory, options)[0]), 1)
            if signature.inputs and signature.outputs and not _has_route(signature):
                continue
        yield name
