"""Runs a backend that was written to the public `despina.backend` interface."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from despina import backend as api
from despina.core import datatypes
from despina.core.config import ModelConfig
from despina.core.errors import Code, ServingError, listing
from despina.core.padding import SizeNames
from despina.core.parameters import PAD_INPUTS
from despina.runtime.backend import InstanceRunner, InstanceSpec, ModelSource, NamedArray
from despina.runtime.execution.padding import with_padding
from despina.runtime.execution.sequence_states import SequenceStates, StatefulInstance
from despina.runtime.execution.stacking import StackedInstance
from despina.runtime.gpu import pinning
from despina.runtime.pb_utils.tensor import as_tensor_value


class NativeBackend:
    """The adapter from a public `Backend`, which works on dicts of arrays, to the worker's `RuntimeBackend`."""

    def __init__(self, source: ModelSource, backend_class: type[api.Backend]) -> None:
        model = api.Model(
            name=source.name,
            version=source.version,
            path=source.file,
            directory=source.directory,
            config=source.config.json,
            settings=source.settings,
            cpus=source.cpus,
            instance_count=source.instance_count,
            kind=source.kind,
            gpu=pinning.device_of(source.gpu) if source.gpu else None,
            gpu_is_optional=source.gpu_is_optional,
        )
        self._backend = backend_class(model)
        self._open_instances = 0

    def inspect(self, auto_complete: bool) -> dict[str, Any]:
        description = self._backend.describe()
        findings = dataclasses.asdict(description) if description else {}
        for output in findings.get("outputs", ()):
            output["has_own_rows"] = self._backend.has_batch_rows(output["name"]) is False
        return findings

    def create_instance(self, config: ModelConfig, spec: InstanceSpec) -> InstanceRunner:
        backend, json = self._backend, config.json
        described = api.Instance(name=spec.name, config=json, group=json["instance_group"][spec.group])
        step = backend.create_sequence_instance(described) if config.has_sequences else None
        states = SequenceStates(step) if step else None
        run = states.run if states else backend.create_instance(described)
        self._open_instances += 1
        instance = make_stacked_instance(
            config, run, self._on_instance_closed, backend.reuses_outputs, backend.takes_gpu_inputs
        )
        instance.may_run_again |= not backend.keeps_state
        instance.takes_only_utf8 = backend.takes_only_utf8
        instance.rows.has_batch_rows = backend.has_batch_rows
        if states:
            return StatefulInstance(instance, states)
        return with_padding(instance, config, self._size_names() if PAD_INPUTS in config.parameters else ({}, {}))

    def _size_names(self) -> tuple[SizeNames, SizeNames]:
        described = self._backend.describe() or api.Description((), ())
        inputs, outputs = (
            {each.name: each.size_names for each in side} for side in (described.inputs, described.outputs)
        )
        return inputs, outputs

    def _on_instance_closed(self) -> None:
        self._open_instances -= 1
        if not self._open_instances:
            self._backend.close()


def make_stacked_instance(
    config: ModelConfig, run: api.Run, close: Callable[[], None], keeps_outputs: bool, takes_gpu_inputs: bool
) -> StackedInstance:
    """Wraps `run`, which takes and returns a whole batch's arrays by name, as an instance that serves requests."""
    declared = {tensor.name: tensor for tensor in (*config.output, *(state.output for state in config.states))}
    bfloat16 = {name for name, tensor in declared.items() if tensor.data_type == datatypes.BF16.config_name}

    def run_named(inputs: dict[str, Any], wanted: list[str]) -> Sequence[NamedArray]:
        results = run(inputs, wanted)
        if type(results) is not dict and not isinstance(results, Mapping):
            problem = f"model '{config.name}' returned a value of type {type(results).__name__}"
            raise ServingError(Code.INTERNAL, f"{problem}; it must return a dict of arrays, by the outputs' names")
        outputs = []
        for name in wanted:
            if (value := results.get(name)) is not None:
                datatype, array = as_tensor_value(name, value)
                is_bfloat16 = name in bfloat16 and array.dtype == np.uint16
                outputs.append((name, datatypes.BF16 if is_bfloat16 else datatype, array))
        if results and not (outputs or declared.keys() & results.keys()):
            problem = f"model '{config.name}' returned {listing(results)}, and none of {listing(wanted)}"
            raise ServingError(Code.INTERNAL, f"{problem}; name them as the config does")
        return outputs

    return StackedInstance(config, run_named, close, keeps_outputs, takes_gpu_inputs)
