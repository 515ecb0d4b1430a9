"""POST /v1/embeddings, for any model from a string to a vector."""

import base64
import contextlib
from typing import Any

import msgspec
import numpy as np

from despina.core import datatypes
from despina.core.errors import Code, ServingError, listing, quote
from despina.core.signature import Signature
from despina.core.tensors import Array
from despina.engine.models.model import LoadedModel
from despina.frontends.openai.adapters import embeddings as vllm
from despina.frontends.openai.body import OpenAiBody
from despina.frontends.openai.errors import BadParameter
from despina.frontends.openai.exchange import OpenAiRequests

_MAX_TEXTS = 2048
_MAX_COUNT = 2**31 - 1
_MAX_NAME_CHARACTERS = 256
FLOATS = (datatypes.FP16, datatypes.BF16, datatypes.FP32, datatypes.FP64)
_COUNT = "num_input_tokens"


async def embed(exchange: OpenAiRequests, body: OpenAiBody) -> dict[str, Any]:
    """Answers a call for embeddings, with one vector for each text."""
    name = body.require("model", str)
    model = await exchange.find(name)
    given = body.require("input", str, list)
    texts = [given] if isinstance(given, str) else given
    if texts and isinstance(texts[0], int | list):
        fix = "send text, which LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False"
        raise BadParameter(
            "input", f"'input' has token ids; tokens are not supported, as each model has its own: {fix}"
        )
    if not (0 < len(texts) <= _MAX_TEXTS and all(isinstance(text, str) for text in texts)):
        raise BadParameter("input", f"'input' must be a string, or from 1 to {_MAX_TEXTS} of them")
    encoding = body.take("encoding_format", str, default="float")
    if encoding not in ("float", "base64"):
        raise BadParameter("encoding_format", f"'encoding_format' must be 'float' or 'base64', got {quote(encoding)}")
    dimensions = body.take_int("dimensions", 1, _MAX_COUNT)
    source, target = _input_and_output(model.signature)
    settings = take_settings(model, body)
    if dimensions and "dimensions" in model.signature.inputs:
        settings["dimensions"] = dimensions
    body.refuse_rest()

    vectors: dict[int, msgspec.Raw] = {}
    tokens = 0
    # A request for each text, so that the model's own batcher decides what runs together.
    responses = exchange.run(model, ({source: text, **settings} for text in texts))
    if source == vllm.REQUEST:
        responses = vllm.embed_with_vllm(exchange, model, texts, dimensions)
    async for number, outputs, _ in responses:
        tokens += int(np.sum(outputs.get(_COUNT, 0)))
        if target in outputs:
            vector = _vector(model, target, outputs[target], dimensions)
            value = base64.b64encode(vector.tobytes()).decode() if encoding == "base64" else vector.tolist()
            vectors[number] = msgspec.Raw(msgspec.json.encode(value))  # all at once would hold up the loop
    if len(vectors) < len(texts):
        raise ServingError(Code.INTERNAL, f"model {quote(model.name)} gave no output {quote(target)}")
    data = [{"object": "embedding", "index": index, "embedding": vectors[index]} for index in range(len(texts))]
    return {"object": "list", "data": data, "model": name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}


def take_settings(model: LoadedModel, body: OpenAiBody, *limits: str) -> dict[str, object]:
    """Takes the parameters that go to the model's inputs of the same names: its prompt, and limits on its tokens."""
    given = {name: body.take_int(name, -1, _MAX_COUNT) for name in ("truncate_prompt_tokens", *limits)}
    settings: dict[str, object] = {name: count for name, count in given.items() if count and count > 0}  # else no limit
    if (prompt_name := body.take("prompt_name", str)) is not None:
        if len(prompt_name) > _MAX_NAME_CHARACTERS:
            raise BadParameter("prompt_name", f"'prompt_name' is over {_MAX_NAME_CHARACTERS} characters long")
        settings["prompt_name"] = prompt_name
    for name in settings.keys() - model.signature.inputs.keys():
        raise BadParameter(name, f"the parameter {quote(name)} is not supported: the model has no input of that name")
    return settings


def makes_embeddings(signature: Signature) -> bool:
    with contextlib.suppress(BadParameter):
        return bool(_input_and_output(signature))
    return False


def _input_and_output(signature: Signature) -> tuple[str, str]:
    """Returns the names of the model's text input and vector output. Raises BadParameter if it has no such pair."""
    if vllm.REQUEST in signature.inputs:
        return vllm.REQUEST, vllm.VECTOR
    inputs, outputs = signature.inputs.values(), signature.outputs.values()
    sources = [tensor for tensor in inputs if not tensor.optional]
    targets = [tensor.name for tensor in outputs if tensor.datatype in FLOATS]
    if len(targets) > 1 or "text_output" in signature.outputs:  # Whisper's `duration` is no vector
        targets = [name for name in targets if name.lower() in ("embedding", "embeddings", "sentence_embedding")]
    if len(sources) != 1 or sources[0].datatype is not datatypes.BYTES or len(targets) != 1:
        needs = "one required input, of strings, and one output of floats, or among several one named 'embedding'"
        has = f"its outputs are {listing(tensor.name for tensor in outputs)}"
        raise BadParameter(
            "model", f"model {quote(signature.model_name)} makes no embeddings: that takes {needs}; {has}"
        )
    return sources[0].name, targets[0]


def _vector(model: LoadedModel, name: str, array: Array, dimensions: int | None) -> Array:
    """Returns one text's output as a flat FP32 vector. Raises BadParameter if it is no vector of `dimensions`."""
    if array.squeeze().ndim > 1:
        problem = f"output {quote(name)} of model {quote(model.name)} has the shape {list(array.shape)} for one text"
        raise BadParameter("model", f"{problem}; pool it to one vector, as in an ensemble's last step")
    if dimensions not in (None, array.size):
        raise BadParameter("dimensions", f"the parameter 'dimensions' is not supported: this model gives {array.size}")
    return array.astype("<f4").ravel()
