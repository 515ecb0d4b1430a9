"""All that follows from a request's header and its model's config, worked out once."""

import math
from dataclasses import dataclass

from despina.core import wire
from despina.core.errors import invalid
from despina.core.requests import Buffers, RequestHeader
from despina.core.signature import Signature
from despina.core.validation import check_request
from despina.scheduling.policy import BatchPolicy, Terms


@dataclass(slots=True, frozen=True)
class Plan:
    sizes: list[int]  # the bytes that each input must have; -1 for BYTES
    terms: Terms
    work_header: bytes  # for the worker


def make_plan(header: RequestHeader, signature: Signature, policy: BatchPolicy) -> Plan:
    for_model, rows = check_request(header, signature)
    # A string, since a string remembers its hash. Requests with different optional inputs get different keys.
    shapes = ((name, signature.inputs[name].ragged or shape[1:]) for name, _, shape in header.inputs)
    shape_key = repr(sorted(shapes)) if signature.max_batch_size else ""
    return Plan(
        sizes=[math.prod(shape) * datatype.size if datatype.size else -1 for _, datatype, shape in header.inputs],
        terms=policy.terms(rows, shape_key, header.priority, header.timeout_us),
        work_header=wire.encode_work(header, for_model, header.outputs or signature.outputs, rows),
    )


def check_sizes(header: RequestHeader, plan: Plan, buffers: Buffers) -> None:
    """The elements of BYTES inputs are counted by the worker, which has to walk them anyway."""
    for spec, expected, buffer in zip(header.inputs, plan.sizes, buffers, strict=True):
        if expected not in (-1, len(buffer)):
            raise invalid(f"input byte size mismatch for input {spec}: expected {expected} bytes, got {len(buffer)}")
