"""Checks a request against its model, before it can share a batch with others."""

from collections.abc import Sequence

from despina.core import datatypes
from despina.core.errors import Code, ServingError, invalid, listing, quote, suggestion
from despina.core.limits import MAX_PARTS
from despina.core.parameters import SPLIT_BATCHES
from despina.core.requests import RequestHeader
from despina.core.signature import Signature, TensorSignature, fits, reshaped
from despina.core.tensors import TensorSpec


class TooManyRows(ServingError):
    """The refusal of a request that the model would take with split_batches."""

    def __init__(self, message: str, rows: int) -> None:
        super().__init__(Code.INVALID_ARG, message)
        self.rows = rows


def check_request(header: RequestHeader, signature: Signature) -> tuple[list[TensorSpec], int]:
    """Checks a request's tensors against its model. Returns the inputs as the model sees them, and the batch size."""
    _check_names(header, signature)
    for_model = [_check_input(spec, signature.inputs[spec.name], signature) for spec in header.inputs]
    rows = _check_batch_size(header.inputs, signature)
    for name in header.class_counts:
        if signature.outputs[name].datatype is datatypes.BYTES:
            raise invalid(f"output {quote(name)} holds strings; classification needs scores")
    return for_model, rows


def _check_names(header: RequestHeader, signature: Signature) -> None:
    """Refuses unknown, repeated and missing inputs, and unknown outputs."""
    given: set[str] = set()
    for name, _, _ in header.inputs:
        if name not in signature.inputs:
            raise _unknown_tensor_error("input", name, list(signature.inputs), signature)
        if name in given:
            raise invalid(f"input {quote(name)} is given twice; give each input once")
        given.add(name)
    if missing := [name for name, declared in signature.inputs.items() if not declared.optional and name not in given]:
        problem = f"missing required input(s) {listing(missing)} for model '{signature.model_name}'"
        raise invalid(f"{problem}; got {listing(spec.name for spec in header.inputs)}")
    for name in header.outputs:
        if name not in signature.outputs:
            raise _unknown_tensor_error("output", name, list(signature.outputs), signature)


def _unknown_tensor_error(role: str, name: str, known: list[str], signature: Signature) -> ServingError:
    problem = f"unexpected inference {role} {quote(name)} for model '{signature.model_name}'{suggestion(name, known)}"
    return invalid(f"{problem}; its {role}s are {listing(known)}")


def _check_input(spec: TensorSpec, declared: TensorSignature, signature: Signature) -> TensorSpec:
    """Checks an input's type and shape, and returns it as the model is to see it, after any `reshape`."""
    name, datatype, shape = spec
    expected, for_model = declared.client_shape, declared.model_shape
    if datatype is declared.datatype and for_model == expected and fits(shape, expected):
        return spec
    subject = f"input {quote(name)} for model '{signature.model_name}'"
    if datatype is not declared.datatype:
        raise invalid(f"unexpected datatype for {subject}: expected {declared.datatype}, got {datatype}")
    if not fits(shape, expected):
        hint = ""
        if signature.max_batch_size and fits((1, *shape), expected):
            hint = f"; the first dimension is the batch, so send one item as {[1, *shape]}"
        elif not signature.max_batch_size and fits(shape[1:], expected):
            hint = "; this model has max_batch_size 0, so it takes no batch dimension"
        raise invalid(f"unexpected shape for {subject}: expected {list(expected)}, got {list(shape)}{hint}")
    model_shape = reshaped(shape, expected, for_model)
    if model_shape is None:
        raise invalid(f"{subject} has the shape {list(shape)}, which cannot be reshaped to {list(for_model)}")
    return TensorSpec(name, datatype, model_shape)


def _check_batch_size(inputs: Sequence[TensorSpec], signature: Signature) -> int:
    """Returns the first dimension that all inputs must share, within max_batch_size; 1 if the model does not batch."""
    if not signature.max_batch_size or not inputs:
        return 1
    first = inputs[0]
    rows = first.shape[0]
    for other in inputs:
        if other.shape[0] != rows:
            raise invalid(f"the inputs' batch sizes, their first dimensions, must be equal: got {first} and {other}")
    most = signature.max_batch_size * (MAX_PARTS if signature.splits else 1)
    if not 1 <= rows <= most:
        rule = f"batch-size must be <= {most} and at least 1 for model '{signature.model_name}'"
        fix = "; split the request, or raise max_batch_size" if rows else ""
        fix += f', or set the model\'s parameter {SPLIT_BATCHES} to "true"' if rows and not signature.splits else ""
        message = f"{rule}, but input {first} has {rows}{fix}"
        raise TooManyRows(message, rows) if 0 < rows <= signature.max_batch_size * MAX_PARTS else invalid(message)
    return rows
