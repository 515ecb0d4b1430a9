"""All that follows from a request's header and its model's config, worked out once."""

from collections.abc import Callable
from typing import Any, Final

from despina.core.errors import ServingError, invalid
from despina.core.ipc.headers import encode_work
from despina.core.padding import Padding
from despina.core.parameters import PAD_TO
from despina.core.requests import RequestHeader
from despina.core.tensors import TensorSpec
from despina.core.validation import check_request
from despina.engine.inference.classification import ClassificationStage
from despina.engine.inference.request import Request, Stage
from despina.engine.models.model import LoadedModel
from despina.scheduling.dynamic_batching.policy import Extents, SchedulingParams

ANY_SIZE: Final = -1  # the elements of BYTES inputs are counted by the worker, which has to walk them anyway


class ValidatedRequest:
    """The result of validating a header against its model, shared by all requests with that header."""

    __slots__ = ("first_stage", "make_copy", "model", "scheduling", "sizes", "work_header")

    def __init__(
        self, model: LoadedModel, first_stage: Stage, sizes: list[int], scheduling: SchedulingParams, work_header: bytes
    ) -> None:
        self.model = model
        self.first_stage = first_stage  # the first of the model's stages that such a request needs
        self.sizes = sizes  # the bytes that each input must have
        self.scheduling = scheduling  # unless its parameters give it a priority or a timeout
        self.work_header = work_header  # for the worker
        # Under a shadow version: takes a request, and returns the one to submit in its place.
        self.make_copy: Callable[[Request], Request] | None = None


def validate(header: RequestHeader, model: LoadedModel) -> ValidatedRequest:
    """Checks a header against the model's signature, and derives what later stages need. Raises ServingError."""
    signature = model.signature
    for_model, rows = check_request(header, signature)
    # A string, since a string remembers its hash. Requests with different optional inputs get different keys.
    shapes: list[tuple[str, Any]]
    shapes = [(spec.name, signature.inputs[spec.name].ragged or spec.shape[1:]) for spec in header.inputs]
    extents: Extents = ()
    if model.padding is not None:
        shapes, extents = _padded_shapes(for_model, model.padding)
    shape_key = repr(sorted(shapes)) if signature.max_batch_size else ""
    first_stage = model.first_stage
    if isinstance(first_stage, ClassificationStage) and not header.class_counts:
        first_stage = first_stage.next_stage
    sizes = [spec.element_count * spec.datatype.size if spec.datatype.size else ANY_SIZE for spec in header.inputs]
    work_header = encode_work(for_model, header.outputs or signature.outputs, rows, header.shares_inputs)
    scheduling = model.policy.scheduling_params(rows, shape_key, extents=extents)
    return ValidatedRequest(model, first_stage, sizes, scheduling, work_header)


def _padded_shapes(inputs: list[TensorSpec], padding: Padding) -> tuple[list[tuple[str, Any]], Extents]:
    """Returns the shapes that decide which requests may share a batch, with -1 for a padded size, and those sizes.

    A size beyond the largest of `pad_to` is -2, so that it makes no other request take a shape that is not listed.
    """
    shapes: list[tuple[str, Any]] = []
    extents = []
    for spec in sorted(inputs, key=lambda spec: spec.name):
        name, _, shape = spec
        sizes = list(shape)
        if name in padding.inputs:
            extents.append(padding.rounded_sizes(name, shape))
            for axis in padding.inputs[name].axes:
                sizes[axis] = -2 if padding.lengths and shape[axis] > padding.lengths[-1] else -1
            if -2 in sizes and 0 in shape:  # no bytes vouch for the long size, and rounding up the 0 would fill it
                raise invalid(f"input {spec} is empty, and has a size beyond the model's {PAD_TO}; make that one 0 too")
        shapes.append((name, tuple(sizes[1:])))
    return shapes, tuple(extents)


def wrong_size_error(header: RequestHeader, validated: ValidatedRequest, position: int, size: int) -> ServingError:
    problem = f"expected {validated.sizes[position]} bytes, got {size}"
    return invalid(f"input byte size mismatch for input {header.inputs[position]}: {problem}")
