"""Tells which kind of PyTorch model a file holds, and loads it for a worker's instances."""

import itertools
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from despina.backend import Backend, BackendError, Description, Instance, Model, Run, Step
from despina.core.log import logger
from despina.runtime.backends.pytorch.aoti import AotiProgram
from despina.runtime.backends.pytorch.exported import ExportedModule
from despina.runtime.backends.pytorch.io_mapping import describe_program, find_batch_rows, warn_of_crossed_names
from despina.runtime.backends.pytorch.options import PyTorchOptions, warn_of_ineffective_parameters
from despina.runtime.backends.pytorch.program import Program
from despina.runtime.backends.pytorch.python_module import PythonModule
from despina.runtime.backends.pytorch.runner import PyTorchRunner
from despina.runtime.backends.pytorch.torchscript.program import ScriptProgram


class PyTorchBackend(Backend):
    """The `pytorch` backend. Instances share one loaded program, unless it has state or the config says otherwise."""

    takes_only_utf8 = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._options = PyTorchOptions(model)
        self._programs = _load_programs(model, self._options)
        self._program_turns = itertools.cycle(self._programs)  # a new instance takes the next
        self.takes_gpu_inputs = model.gpu is not None
        first = self._programs[0]
        self.keeps_state = first.stateful
        self._batch_rows = find_batch_rows(first, model.typed_config)
        # A model that gets a sequence's controls looks after its own state.
        self._sets_state = bool(first.state) and not model.typed_config.control_inputs

    def describe(self) -> Description | None:
        return describe_program(self._programs[0], self.model.typed_config)

    def has_batch_rows(self, output: str) -> bool | None:
        return self._batch_rows.get(output)

    def create_instance(self, instance: Instance) -> Run:
        runner = self._make_runner(instance)
        return runner.run_from_initial_state if self._sets_state else runner.run

    def create_sequence_instance(self, instance: Instance) -> Step | None:
        return self._make_runner(instance).run_sequence_step if self._sets_state else None

    def _make_runner(self, instance: Instance) -> PyTorchRunner:
        return PyTorchRunner(next(self._program_turns), instance.typed_config, self._options, self._batch_rows)

    def close(self) -> None:
        for program in self._programs:
            program.close()


def _load_programs(model: Model, options: PyTorchOptions) -> list[Program]:
    """Loads the model: one program for all instances if they can share it, or else one for each."""
    kind = _program_class(model.path)
    first = kind(model, options, None)
    warn_of_ineffective_parameters(model, is_script=kind is ScriptProgram, is_source=kind is PythonModule)
    warn_of_crossed_names(model.typed_config, first.arguments or ())
    shared = not first.stateful if options.share_weights is None else options.share_weights
    if shared or model.instance_count == 1:
        return [first]
    logger.debug("each instance gets a module of its own")
    return [first, *(kind(model, options, first) for _ in range(model.instance_count - 1))]


def _program_class(path: Path) -> Callable[[Model, PyTorchOptions, Any], Program]:
    """Returns the kind of program that the file's suffix or its archive's contents show."""
    if path.suffix == ".py":
        return PythonModule
    names = _list_archive(path)
    if any("data/aotinductor/" in name for name in names):
        return AotiProgram
    if any(name.endswith("/constants.pkl") for name in names):
        return ScriptProgram
    if any(name.endswith(("models/model.json", "serialized_exported_program.json")) for name in names):
        return ExportedModule
    if any(name.endswith("/data.pkl") for name in names):
        raise BackendError(
            f"{path} was written by torch.save, so it has no code to run; write it with torch.export.save or "
            'torch.jit.save, or put the module\'s class in a model.py beside its state dict and set runtime: "model.py"'
        )
    raise BackendError(f"{path} holds no PyTorch model; write it with torch.export.save or torch.jit.save")


def _list_archive(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except zipfile.BadZipFile:
        raise BackendError(
            f"{path} is not a whole zip archive, as TorchScript and .pt2 files are; copy it again "
            "(after git lfs pull, if it comes from Git), or write it with torch.export.save or torch.jit.save"
        ) from None
    except OSError as error:
        raise BackendError(f"cannot read {path}: {error.strerror}") from None
