"""A request to try a new model with, and the commands that serve it and send that request."""

import json
import math
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote as in_url

from despina.core import datatypes
from despina.core.config import WarmupInput, WarmupSample
from despina.core.errors import ServingError
from despina.core.signature import Signature, TensorSignature
from despina.engine.inference.responder import OutputDecoder
from despina.engine.lifecycle.warmup import warm_up
from despina.engine.models.hosted import HostedModel

REQUEST_FILE = "request.json"

_ADDRESS = "127.0.0.1:8000"
_LONGEST_INLINE_BODY = 600
_MOST_VALUES = 50_000_000
# For dimensions that vary. Convolutions and pooling refuse the small ones.
_SIZES = (3, 1, 32, 224)


@dataclass(frozen=True)
class ExampleRequest:
    """An HTTP request that the new model answers. A long body goes in a file."""

    route: str
    body: str

    @property
    def needs_file(self) -> bool:
        return len(self.body) > _LONGEST_INLINE_BODY

    def curl_command(self, model: Path) -> str:
        url = f"{_ADDRESS}/v2/models/{in_url(model.name)}/{self.route}"
        data = ["-d", f"@{model / REQUEST_FILE}" if self.needs_file else self.body] if self.body else []
        return shlex.join(["curl", url, *data])


# For the llm backend, by the model's task.
FOR_TASK = {
    "generate": ExampleRequest("generate", '{"text_input": "The capital of France is", "max_tokens": 10}'),
    "embed": ExampleRequest("generate", '{"text": "Paris is in France."}'),
    "score": ExampleRequest("generate", '{"query": "Where is Paris?", "document": "Paris is in France."}'),
}
FOR_ANY_MODEL = ExampleRequest("config", "")  # which lists its inputs


def serve_command(repository: Path) -> str:
    return shlex.join(["despina", "serve", f"--model-repository={repository}"])


def for_tensors(signature: Signature, size: int = _SIZES[0], is_decoupled: bool = False) -> ExampleRequest:
    """Builds a request of zeros, which are also valid as indexes and tokens. Free dimensions get `size`."""
    tensors = [tensor for tensor in signature.inputs.values() if not tensor.optional] or list(signature.inputs.values())
    inputs = [_input_json(tensor, _example_shape(tensor, signature, size)) for tensor in tensors]
    if is_decoupled:  # which `infer` refuses over HTTP
        return ExampleRequest("generate_stream", json.dumps({each["name"]: each["data"] for each in inputs}))
    return ExampleRequest("infer", json.dumps({"inputs": inputs}))


async def find_working_size(model: HostedModel) -> int:
    """Runs the model on zeros, with one size after another. Raises the ServingError of the first if none works."""
    signature, failures = model.signature, []
    is_batched = signature.max_batch_size > 0
    tried: list[dict[str, list[int]]] = []
    for size in _SIZES:
        shapes = {name: _example_shape(tensor, signature, size) for name, tensor in signature.inputs.items()}
        if shapes in tried or (tried and sum(map(math.prod, shapes.values())) > _MOST_VALUES):
            continue
        tried.append(shapes)
        inputs = {
            name: WarmupInput(tensor.datatype.config_name, tuple(shapes[name][is_batched:]))
            for name, tensor in signature.inputs.items()
        }
        # Two rows, so that an output whose first dimension is not the batch shows.
        sample = WarmupSample(batch_size=min(max(signature.max_batch_size, 1), 2), inputs=inputs)
        definition = replace(model.definition, config=model.definition.config._replace(model_warmup=(sample,)))
        try:
            await warm_up(definition, signature, OutputDecoder(signature), model.instances[0])
        except ServingError as error:
            failures.append(ServingError(error.code, error.message.partition(": ")[2]))
            if not model.instances:  # it has crashed
                break
        else:
            return size
    raise failures[0]


def _example_shape(tensor: TensorSignature, signature: Signature, size: int) -> list[int]:
    batch = [1] * (signature.max_batch_size > 0)
    varying = 1 if tensor.datatype is datatypes.BYTES else size
    return [*batch, *(varying if each == -1 else each for each in tensor.client_shape[len(batch) :])]


def _input_json(tensor: TensorSignature, shape: list[int]) -> dict[str, Any]:
    value = {datatypes.BYTES: "hello", datatypes.BOOL: False}.get(tensor.datatype, 0)
    return {"name": tensor.name, "datatype": tensor.datatype.name, "shape": shape, "data": [value] * math.prod(shape)}
