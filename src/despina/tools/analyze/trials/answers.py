"""Sends some of the load's own requests, and compares their answers between two configs."""

import http.client
import json
import urllib.parse
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from despina.core import datatypes
from despina.core.config import ModelConfig
from despina.core.errors import quote
from despina.core.tensors import TensorSpec, as_numbers
from despina.tools import perf
from despina.tools.analyze.trials.server import TrialServer
from despina.tools.perf.inputs import build_request_streams
from despina.tools.perf.model import ModelTree, TargetModel
from despina.tools.perf.options import Tensors

Answer = dict[str, tuple[TensorSpec, bytes]]  # by output

_MOST_REQUESTS = 32
_LENGTH_HEADER = "Inference-Header-Content-Length"
# A batch of another shape adds its numbers up in another order.
_TOLERANCES = {"FP64": 1e-3, "FP32": 1e-3, "FP16": 2e-2, "BF16": 5e-2}


def sample_requests(config: ModelConfig, inputs: perf.Inputs) -> list[Tensors]:
    """Returns some of the load's requests that all differ: in their shapes if any do, or else in their contents."""
    specs = tuple(TensorSpec(each.name, datatypes.BY_CONFIG_NAME[each.data_type], each.dims) for each in config.input)
    optional = frozenset(each.name for each in config.input if each.optional)
    model = TargetModel(ModelTree(config.name, ""), specs, optional, config.max_batch_size)
    (requests,) = build_request_streams(model, inputs)
    by_shape = {tuple(spec for spec, _ in each): each for each in requests}
    distinct = list((by_shape if len(by_shape) > 1 else {tuple(each): each for each in requests}).values())
    return distinct[:: -(-len(distinct) // _MOST_REQUESTS)]


def ask_all(
    server: TrialServer, job: perf.PerfJob, requests: Sequence[Tensors], at_once: bool, timeout: float
) -> list[Answer]:
    """Returns the answers to the requests. One that a full queue refuses is sent again alone. Raises TrialFailed."""

    def ask(tensors: Tensors) -> Answer | str:
        return _ask(server, job, tensors, timeout)

    with ThreadPoolExecutor(_MOST_REQUESTS if at_once else 1) as threads:
        firsts = list(threads.map(ask, requests))
    answers = []
    for tensors, first in zip(requests, firsts, strict=True):
        answer = ask(tensors) if isinstance(first, str) and first.startswith("HTTP 503") else first
        if isinstance(answer, str):
            raise server.diagnose("errors", f"{job.model} answered {answer}")
        answers.append(answer)
    return answers


def find_difference(expected: Sequence[Answer], got: Sequence[Answer]) -> str:
    """Describes the first output that differs by more than rounding. Empty if none does."""
    for before, after in zip(expected, got, strict=True):
        if odd := before.keys() ^ after.keys():
            return f"output {quote(min(odd))} is in only one of two answers"
        for name, (spec, data) in before.items():
            other_spec, other_data = after[name]
            if spec != other_spec:
                return f"output {quote(name)} has the shape {list(other_spec.shape)}, not {list(spec.shape)}"
            if data != other_data and not _are_close(spec, data, other_data):
                return f"output {quote(name)} has other values"
    return ""


def _are_close(spec: TensorSpec, expected: bytes, got: bytes) -> bool:
    if (tolerance := _TOLERANCES.get(spec.datatype.name)) is None:
        return False
    before, after = (as_numbers(spec.datatype, data).astype(np.float64) for data in (expected, got))
    scale = min(np.abs(before[np.isfinite(before)]).max(initial=0.0), 1.0)
    return bool(np.allclose(after, before, tolerance, tolerance * scale, equal_nan=True))


def _ask(server: TrialServer, job: perf.PerfJob, tensors: Tensors, timeout: float) -> Answer | str:
    """Sends one request over HTTP, and returns its answer or its error."""
    inputs = [
        {"name": name, "datatype": datatype.name, "shape": shape, "parameters": {"binary_data_size": len(data)}}
        for (name, datatype, shape), data in tensors
    ]
    head = json.dumps({"inputs": inputs, "parameters": {**job.inputs.parameters, "binary_data_output": True}}).encode()
    path = f"/v2/models/{urllib.parse.quote(job.model, safe='')}/infer"
    connection = http.client.HTTPConnection(server.addresses["http"], timeout=timeout)
    try:
        connection.request(
            "POST", path, b"".join([head, *(data for _, data in tensors)]), {_LENGTH_HEADER: str(len(head))}
        )
        response = connection.getresponse()
        body = response.read()
    except (OSError, http.client.HTTPException) as error:
        return f"nothing ({error})"
    finally:
        connection.close()
    offset = int(response.getheader(_LENGTH_HEADER, len(body)))
    document = json.loads(body[:offset])
    if response.status != 200:
        return f"HTTP {response.status}: {document['error']}"
    answer = {}
    for output in document.get("outputs", ()):
        size = output.get("parameters", {}).get("binary_data_size", 0)
        spec = TensorSpec(output["name"], datatypes.BY_NAME[output["datatype"]], tuple(output["shape"]))
        answer[spec.name], offset = (spec, body[offset : offset + size]), offset + size
    return answer
