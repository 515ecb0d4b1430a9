"""POST /v1/rerank, in Cohere's and vLLM's form, for any model from a query and a document to a score."""

import os
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from despina.core import datatypes
from despina.core.errors import Code, ServingError, quote
from despina.core.signature import Signature
from despina.core.tensors import Array
from despina.engine.background import convert_in_thread_if_large
from despina.frontends.openai.body import OpenAiBody
from despina.frontends.openai.embeddings import FLOATS, take_settings
from despina.frontends.openai.errors import BadParameter
from despina.frontends.openai.exchange import OpenAiRequests

_MAX_QUERY_CHARACTERS = 1 << 20  # it is sent again with each document
_RESULTS_AT_ONCE = 1024
_NEUTRAL = {"max_chunks_per_doc": (1,), "use_activation": (True,), "truncation_side": ("right",)}


def is_reranker(signature: Signature) -> bool:
    """Returns whether a model requires just the strings `query` and `document`, and gives a float `score`."""
    required = {tensor.name: tensor.datatype for tensor in signature.inputs.values() if not tensor.optional}
    score = signature.outputs.get("score")
    return required == dict.fromkeys(("query", "document"), datatypes.BYTES) and bool(
        score and score.datatype in FLOATS
    )


async def rerank(exchange: OpenAiRequests, body: OpenAiBody) -> dict[str, Any]:
    """Answers a call to rerank with the documents' indices and scores, best first."""
    name = body.require("model", str)
    model = await exchange.find(name)
    if not is_reranker(model.signature):
        needs = "the required string inputs 'query' and 'document', and an output 'score' of floats"
        raise BadParameter("model", f"model {quote(model.name)} does not rerank: that takes {needs}")
    query = body.require("query", str)
    if len(query) > _MAX_QUERY_CHARACTERS:
        raise BadParameter("query", f"'query' has {len(query)} characters; the limit is {_MAX_QUERY_CHARACTERS}")
    given = body.require("documents", list, str)
    documents = [given] if isinstance(given, str) else given
    fields = body.take("rank_fields", list)
    top_n = body.take_int("top_n", 0, 2**63 - 1) or None  # vLLM's 0 is all
    returns_documents = body.take("return_documents", bool, default=True)
    settings = take_settings(model, body, "max_tokens_per_doc", "max_tokens_per_query")
    body.take("priority", int)  # among Cohere's own customers
    body.refuse_rest(_NEUTRAL)
    texts = await convert_in_thread_if_large(body.size, _texts, documents, fields)

    scores, is_scored, tokens = np.zeros(len(texts)), np.zeros(len(texts), bool), 0
    requests = ({"query": query, "document": text, **settings} for text in texts)
    async for number, outputs, _ in exchange.run(model, requests):
        tokens += int(np.sum(outputs.get("num_input_tokens", 0)))
        if (score := outputs.get("score")) is not None:
            if score.size != 1:
                raise BadParameter("model", f"model {quote(model.name)} gives {score.size} scores for one document")
            scores[number], is_scored[number] = score.item(), True
    if not is_scored.all():
        raise ServingError(Code.INTERNAL, f"model {quote(model.name)} gave no output 'score'")
    arguments = scores, top_n, documents if returns_documents else None
    return {
        "id": f"rerank-{os.urandom(12).hex()}",
        "model": name,
        "results": await convert_in_thread_if_large(body.size, _results, *arguments),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "meta": {"tokens": {"input_tokens": tokens}},
    }


def _texts(documents: Sequence[Any], fields: Sequence[Any] | None) -> list[str]:
    """Returns what the model is to read of each document. Raises BadParameter."""
    if fields and not (all(isinstance(field, str) for field in fields) and len(set(fields)) == len(fields)):
        raise BadParameter("rank_fields", f"'rank_fields' must be distinct strings, got {quote(fields)}")
    return [_text(index, document, fields or ("text",)) for index, document in enumerate(documents)]


def _text(index: int, document: object, fields: Sequence[str]) -> str:
    """Returns a string itself, an object's one field, or several fields as lines of `name: value`."""
    if isinstance(document, str):
        return document
    if not (isinstance(document, dict) and all(isinstance(document.get(field), str) for field in fields)):
        expected = f"a string, or an object with a string in {' and '.join(map(quote, fields))}"
        raise BadParameter("documents", f"document {index} must be {expected}, got {quote(document)}")
    return "\n".join(f"{field}: {document[field]}" for field in fields) if fields[1:] else document[fields[0]]


def _results(scores: Array, top_n: int | None, documents: Sequence[Any] | None) -> msgspec.Raw:
    """Returns the best results as JSON. It is encoded in pieces, between which the loop can have the GIL."""

    def result(index: int) -> dict[str, object]:
        entry: dict[str, object] = {"index": index, "relevance_score": float(scores[index])}
        if documents:
            entry["document"] = {"text": documents[index]} if isinstance(documents[index], str) else documents[index]
        return entry

    order = np.argsort(-scores, kind="stable")[:top_n]
    pieces = (order[start : start + _RESULTS_AT_ONCE].tolist() for start in range(0, len(order), _RESULTS_AT_ONCE))
    return msgspec.Raw(b"[%b]" % b",".join(msgspec.json.encode([*map(result, piece)])[1:-1] for piece in pieces))
