"""The tensors of the requests: generated or supplied, and then batched."""

import math
import string

import numpy as np

from despina.core import datatypes
from despina.core.errors import quote
from despina.core.parameters import SPLIT_BATCHES
from despina.core.signature import fits
from despina.core.tensors import NUMPY_TYPES, TensorSpec, float32_to_bfloat16, pack_strings
from despina.tools.perf.errors import InputError, no_such_input
from despina.tools.perf.input_files import read_streams
from despina.tools.perf.model import TargetModel
from despina.tools.perf.options import Inputs, Tensors

_LETTERS = np.frombuffer((string.ascii_letters + string.digits).encode(), np.uint8)
_MOST_BYTES = 2**31 - 2**20  # protobuf's limit for a message, less room for all but the tensors


def build_request_streams(model: TargetModel, options: Inputs) -> list[list[Tensors]]:
    """Returns the requests of each stream, in order. Only a model with sequences has more than one stream."""
    _check_batch_size(model, options.batch_size)
    specs = _apply_shape_flags(model, options)
    if options.files:
        streams = [stream for path in options.files for stream in read_streams(path, specs, model.optional)]
    else:
        wanted = [spec for spec in specs if spec.name not in model.optional or spec.name in options.shapes] or specs
        _check_generable(wanted, options)
        random = np.random.default_rng(0)
        streams = [[[(spec, _generate_tensor(spec, options, random)) for spec in wanted]]]
    if not model.has_sequences:
        streams = [[step for stream in streams for step in stream]]
    if model.max_batch_size == 0:
        return streams
    return [_batch_steps(stream, options.batch_size) for stream in streams]


def _check_batch_size(model: TargetModel, batch_size: int) -> None:
    name = quote(model.tree.name)
    if batch_size > 1 and model.has_sequences:
        raise InputError(f"{name} takes sequences, whose requests have one row each; leave out --batch-size")
    if batch_size > 1 and model.max_batch_size == 0:
        raise InputError(f"{name} has no batch dimension; leave out --batch-size, and give any sizes with --shape")
    if model.max_batch_size and batch_size > model.max_batch_size and not model.splits:
        fix = f"--batch-size cannot be more, unless the model has the parameter {SPLIT_BATCHES}"
        raise InputError(f"{name} has a max_batch_size of {model.max_batch_size}; {fix}")


def _apply_shape_flags(model: TargetModel, options: Inputs) -> list[TensorSpec]:
    specs = {spec.name: spec for spec in model.inputs}
    for name, shape in options.shapes.items():
        if name not in specs:
            raise InputError(f"--shape: {no_such_input(name, specs)}")
        if not fits(shape, specs[name].shape):
            hint = "" if model.max_batch_size == 0 else "; leave out the batch dimension, which --batch-size gives"
            raise InputError(f"--shape: {list(shape)} does not fit the input {specs[name]}{hint}")
        specs[name] = specs[name]._replace(shape=tuple(shape))
    return list(specs.values())


def _check_generable(specs: list[TensorSpec], options: Inputs) -> None:
    """Raises InputError if inputs cannot be generated: a size is free, or a request would pass 2 GiB."""
    if free := [spec for spec in specs if -1 in spec.shape]:
        flags = (f"--shape {spec.name}:{','.join(str(16 if n < 0 else n) for n in spec.shape)}" for spec in free)
        raise InputError(f"a size is free in {', '.join(map(str, free))}; choose it, as in {' '.join(flags)}")
    string_bytes = 4 + (options.string_length if options.string is None else len(options.string))
    size = options.batch_size * sum(spec.element_count * (spec.datatype.size or string_bytes) for spec in specs)
    if size > _MOST_BYTES:
        raise InputError(f"a request would take {size:,} bytes, over 2 GiB; lower --shape or --batch-size")


def _generate_tensor(spec: TensorSpec, options: Inputs, random: np.random.Generator) -> bytes:
    """Returns a tensor's bytes: random values, or the zeros or string that the options ask for."""
    count, datatype = spec.element_count, spec.datatype
    if datatype is datatypes.BYTES:
        if options.string is not None:
            return pack_strings([options.string.encode(errors="surrogateescape")] * count)
        if options.zeros:
            return pack_strings([b"0"] * count)
        return pack_strings(random.choice(_LETTERS, options.string_length).tobytes() for _ in range(count))
    if options.zeros:
        return bytes(count * datatype.size)
    if datatype is datatypes.BF16:
        return float32_to_bfloat16(random.random(count, np.float32)).tobytes()
    if datatype.name.startswith("FP"):
        return random.random(count, np.float32).astype(NUMPY_TYPES[datatype]).tobytes()
    # Wider integers are mostly indexes and masks, which a larger value would break.
    beyond = 256 if datatype is datatypes.UINT8 else 2
    return random.integers(0, beyond, count, np.uint8).astype(NUMPY_TYPES[datatype]).tobytes()


def _batch_steps(steps: list[Tensors], rows: int) -> list[Tensors]:
    """Joins consecutive steps of the same shapes into batches of `rows`. Where they run out, they are repeated."""
    runs: list[list[Tensors]] = []
    for step in steps:
        if runs and len(runs[-1]) < rows and [spec for spec, _ in step] == [spec for spec, _ in runs[-1][0]]:
            runs[-1].append(step)
        else:
            runs.append([step])
    return [_stack_rows((run * math.ceil(rows / len(run)))[:rows]) for run in runs]


def _stack_rows(steps: list[Tensors]) -> Tensors:
    return [
        (spec._replace(shape=(len(steps), *spec.shape)), b"".join(step[position][1] for step in steps))
        for position, (spec, _) in enumerate(steps[0])
    ]
