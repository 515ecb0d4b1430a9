"""The tensors that the server adds to a sequence's requests, controls and state, and takes from its responses."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from despina.core import datatypes
from despina.core.buffers import Buffer
from despina.core.config import ControlInput, InitialState, ModelConfig, StateConfig
from despina.core.errors import invalid
from despina.core.ipc.headers import decode_work, encode_work
from despina.core.memo import Memo
from despina.core.requests import SEQUENCE_END, SEQUENCE_START, Buffers, RequestHeader, ResponseHeader
from despina.core.signature import Signature, TensorSignature, reshaped
from despina.core.tensors import NUMPY_TYPES, TensorSpec, pack_strings
from despina.repository.config.checks.sequences import FALSE_TRUE_TYPES, initial_state_file
from despina.scheduling.sequence_batching.batcher import SequenceId

_ID = "CONTROL_SEQUENCE_CORRID"
_READY = "CONTROL_SEQUENCE_READY"
_FLAGS = {"CONTROL_SEQUENCE_START": SEQUENCE_START, "CONTROL_SEQUENCE_END": SEQUENCE_END}


class ImplicitState(NamedTuple):
    """A sequence's implicit state, as the inputs of its next request."""

    specs: tuple[TensorSpec, ...]
    buffers: tuple[Buffer, ...]


@dataclass(slots=True, frozen=True)
class StepLayout:
    """A request as the model gets it: the client's inputs, then the controls, then the state."""

    header: RequestHeader
    work_header: bytes
    hidden: frozenset[str]  # outputs that are made only for the state
    replaced: frozenset[int]  # positions of the client's inputs that give way to a control or a state of their name


class _Control(NamedTuple):
    """A control input of the sequence batcher, with its values encoded."""

    kind: str
    spec: TensorSpec
    false_true: tuple[bytes, ...]  # empty for the id


class SequenceTensors:
    """Builds one model's control and state inputs, and takes the state outputs from its responses."""

    def __init__(self, config: ModelConfig, version: int, model_path: Path) -> None:
        """Reads the initial state's files, so call it in a thread. Raises ServingError."""
        signature = Signature.from_config(config, version)
        batch = (1,) if signature.max_batch_size else ()
        self._controls = [_parse_control(entry, (*batch, 1)) for entry in config.control_inputs]
        self.id_type = next((control.spec.datatype for control in self._controls if control.kind == _ID), None)
        is_number = self.id_type is not datatypes.BYTES
        self.largest_id = int(np.iinfo(NUMPY_TYPES[self.id_type]).max) if self.id_type and is_number else 2**64 - 1
        initial = [_read_initial_state(state, batch, model_path) for state in config.states]
        self.initial = ImplicitState(tuple(spec for spec, _ in initial), tuple(data for _, data in initial))
        self._positions = {state.output_name: position for position, state in enumerate(config.states)}
        outputs = {state.output_name: _state_output_signature(state, bool(batch)) for state in config.states}
        self.signature = replace(signature, outputs={**outputs, **signature.outputs})  # with all that the model returns
        self._layouts: Memo[tuple[Any, ...], StepLayout] = Memo()
        self._fillers: Memo[bytes, tuple[bytes, list[bytes]]] = Memo()
        self._visible: Memo[tuple[ResponseHeader, frozenset[str]], ResponseHeader] = Memo()

    def layout(self, header: RequestHeader, work_header: bytes, state: ImplicitState) -> StepLayout:
        """Returns the layout of a client's request, given by its two headers, with controls and `state` added."""
        key = (work_header, state.specs)
        if layout := self._layouts.get(key):
            return layout
        work = decode_work(work_header)
        # The state is kept until the model has made the next, so that a request that fails changes nothing.
        shares = header.shares_inputs or bool(state.specs)
        supplied = [*(control.spec for control in self._controls), *state.specs]
        names = {spec.name for spec in supplied}
        replaced = frozenset(position for position, spec in enumerate(work.inputs) if spec.name in names)
        inputs = [*(spec for spec in work.inputs if spec.name not in names), *supplied]
        hidden = frozenset(self._positions.keys() - work.outputs)
        extended = encode_work(inputs, sorted(work.outputs | hidden), 1, shares)
        layout = StepLayout(replace(header, shares_inputs=shares), extended, hidden, replaced)
        return self._layouts.remember(key, layout, len(work_header) + len(extended))

    def filler(self, neighbour: StepLayout) -> tuple[bytes, list[bytes]]:
        """Returns the work header and the inputs of a row without a request, in a batch with `neighbour`."""
        if filler := self._fillers.get(neighbour.work_header):
            return filler
        inputs = decode_work(neighbour.work_header).inputs
        names = (control.spec.name for control in self._controls)
        controls = dict(zip(names, self.controls(0, 0, ready=False), strict=True))
        buffers = [controls.get(spec.name) or zeros(spec) for spec in inputs]
        work_header = encode_work(inputs, (), 1, shares_inputs=False)
        size = 2 * len(work_header) + sum(map(len, buffers))
        return self._fillers.remember(neighbour.work_header, (work_header, buffers), size)

    def next_state(
        self, state: ImplicitState, header: ResponseHeader, buffers: Buffers, hidden: frozenset[str]
    ) -> ImplicitState:
        """Returns the state after a response. A state tensor that the response lacks stays as it was."""
        specs, kept = list(state.specs), list(state.buffers)
        for (name, datatype, shape), buffer in zip(header.outputs, buffers, strict=True):
            if (position := self._positions.get(name)) is not None:
                output = self.signature.outputs[name]
                shape = reshaped(shape, output.client_shape, output.model_shape) or shape
                if name not in hidden:
                    buffer = bytes(buffer)  # the response's reader may write to it
                specs[position], kept[position] = TensorSpec(specs[position].name, datatype, shape), buffer
        return ImplicitState(tuple(specs), tuple(kept))

    def without_hidden(
        self, header: ResponseHeader, buffers: Buffers, hidden: frozenset[str]
    ) -> tuple[ResponseHeader, Buffers]:
        """Returns a response without its `hidden` outputs."""
        visible = self._visible.get((header, hidden))
        if visible is None:
            visible = replace(header, outputs=tuple(spec for spec in header.outputs if spec.name not in hidden))
            self._visible.remember((header, hidden), visible, len(repr(header)))
        return visible, [data for spec, data in zip(header.outputs, buffers, strict=True) if spec.name not in hidden]

    def controls(self, id: SequenceId, flags: int, ready: bool) -> list[bytes]:
        """Returns the bytes of each control input (START, END, READY, CORRID), in the config's order."""
        values = []
        for kind, spec, false_true in self._controls:
            if kind != _ID:
                values.append(false_true[ready if kind == _READY else bool(flags & _FLAGS[kind])])
            elif spec.datatype is datatypes.BYTES:
                values.append(pack_strings([str(id or "").encode(errors="surrogatepass")]))
            else:
                values.append(int(id).to_bytes(spec.datatype.size, "little"))
        return values


def _parse_control(entry: ControlInput, shape: tuple[int, ...]) -> _Control:
    (control,) = entry.control
    field = next((field for field in FALSE_TRUE_TYPES if getattr(control, field)), None)
    datatype = datatypes.BY_CONFIG_NAME[FALSE_TRUE_TYPES[field] if field else control.data_type]
    values = tuple(np.array(value, NUMPY_TYPES[datatype]).tobytes() for value in control.false_true)
    return _Control(control.kind, TensorSpec(entry.name, datatype, shape), values)


def _read_initial_state(state: StateConfig, batch: tuple[int, ...], model_path: Path) -> tuple[TensorSpec, bytes]:
    (initial,) = state.initial_state or [InitialState(dims=tuple(map(abs, state.dims)))]
    spec = TensorSpec(state.input_name, datatypes.BY_CONFIG_NAME[state.data_type], (*batch, *initial.dims))
    file = None if initial.data_file is None else initial_state_file(model_path, initial.data_file)
    return spec, read_tensor(spec, file) if file else zeros(spec)


def _state_output_signature(state: StateConfig, batched: bool) -> TensorSignature:
    shape = (-1,) * batched + state.dims
    datatype = datatypes.BY_CONFIG_NAME[state.data_type]
    return TensorSignature(state.output_name, datatype, shape, shape, optional=False, ragged=False)


def read_tensor(spec: TensorSpec, file: Path) -> bytes:
    """Returns a tensor's bytes from a file of raw data, which may be longer. Raises ServingError."""
    try:
        data = file.read_bytes()
    except OSError as error:
        raise invalid(f"cannot read {file}: {error.strerror}") from None
    return data if spec.datatype is datatypes.BYTES else data[: spec.element_count * spec.datatype.size]


def zeros(spec: TensorSpec) -> bytes:
    return bytes(spec.element_count * (spec.datatype.size or 4))  # an empty string is its length, in 4 bytes
