"""Takes a compiled backend through its life cycle: the backend's, the model's, and each instance's."""

import atexit
import contextlib
import functools
import json
import os
import threading
from typing import Any

from despina.core import log
from despina.core.config import ModelConfig
from despina.core.errors import ServingError
from despina.runtime.backend import InstanceRunner, InstanceSpec, ModelSource
from despina.runtime.backends.compiled.instance import CompiledInstance
from despina.runtime.backends.compiled.library import EXECUTE, BackendLibrary
from despina.runtime.backends.compiled.server import Server
from despina.runtime.execution.padding import with_padding
from despina.runtime.gpu import pinning

_KINDS = {"CPU": 1, "GPU": 2, "MODEL": 3}  # as in TRITONSERVER_InstanceGroupKind
_READY = "TRITONBACKEND_ModelInstanceReady"


class CompiledBackend:
    """One model on its backend's library. It has a worker to itself, so the backend starts and ends with the model."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._library = library = BackendLibrary(source.file)
        self._server = Server(library.api, source.config.json)
        self._backend, attributes, self._model = library.api.open_model(
            self._server,
            log.verbosity,
            (source.config.backend.encode(), os.fsencode(source.file.parent), _backend_config(source)),
            (source.name.encode(), os.fsencode(source.directory), source.version, source.auto_complete),
        )
        self._lock = threading.RLock()
        self._open_instances = 0
        self._finalizers: list[tuple[str, int]] = []  # of what has been initialized, with its address
        atexit.register(self._finalize_if_unused)  # a failed load has no instance whose closing would do it
        library.call("TRITONBACKEND_Initialize", self._backend)
        self._finalizers.append(("TRITONBACKEND_Finalize", self._backend))
        library.call("TRITONBACKEND_GetBackendAttribute", self._backend, attributes)
        self._blocks_device, loads_in_parallel, self._prefers_cpu = library.api.read_attributes()
        library.call("TRITONBACKEND_ModelInitialize", self._model)
        self._finalizers.append(("TRITONBACKEND_ModelFinalize", self._model))
        self._server.may_complete_config = False
        self._loading = contextlib.nullcontext() if loads_in_parallel else self._lock
        self._device = threading.Lock()

    def inspect(self, auto_complete: bool) -> dict[str, Any]:
        return {"config": self._server.config} if self._server.config != self._source.config.json else {}

    def create_instance(self, config: ModelConfig, spec: InstanceSpec) -> InstanceRunner:
        library, self._server.config = self._library, config.json
        kind = "CPU" if spec.gpu and self._prefers_cpu and self._source.gpu_is_optional else spec.kind
        device = pinning.device_of(spec.gpu) if spec.gpu and kind == "GPU" else 0
        address = library.api.new_instance(
            library.address_of(EXECUTE),
            spec.name.encode(),
            _KINDS[kind],
            device,
            json.dumps({f"gpu_{device}" if kind == "GPU" else kind.lower(): {}}).encode(),
            spec.passive,
            tuple(profile.encode() for profile in config.instance_group[spec.group].profile),
            config.is_decoupled,
            bool(config.sequence_batching and config.sequence_batching.iterative_sequence),
            tuple(state.output_name.encode() for state in config.states),
        )
        with self._lock:
            self._open_instances += 1
        try:
            with self._loading:
                library.call("TRITONBACKEND_ModelInstanceInitialize", address)
        except ServingError:
            self._finalize_instance(address)  # as in Triton: it may have set its state before it failed
            raise
        takes_turns = self._blocks_device and kind == "GPU" and not config.has_sequences
        instance = CompiledInstance(
            library, address, config, self._device if takes_turns else None, self._close_instance
        )
        if library.has(_READY):
            instance.hooks = {"is_ready": functools.partial(self._check_ready, address)}
        return with_padding(instance, config)

    def _check_ready(self, address: int) -> bool:
        """Returns True, or raises the backend's reason why the instance is not ready."""
        self._library.call(_READY, address)
        return True

    def _close_instance(self, address: int) -> None:
        self._finalize_instance(address)
        self._finalize_if_unused()

    def _finalize_instance(self, address: int) -> None:
        with self._lock:
            self._finalize("TRITONBACKEND_ModelInstanceFinalize", address)
            self._open_instances -= 1

    def _finalize_if_unused(self) -> None:
        """Finalizes the model and then the backend, once, if no instance is open."""
        if not self._open_instances:  # before the lock too, which an instance that hangs in its start holds
            with self._lock:
                while self._finalizers and not self._open_instances:
                    self._finalize(*self._finalizers.pop())

    def _finalize(self, function: str, address: int) -> None:
        """Calls a finalizer, and only logs its error, so that the others run too."""
        try:
            self._library.call(function, address)
        except ServingError as error:
            log.logger.error("%s", error.message)


def _backend_config(source: ModelSource) -> bytes:
    """Returns the backend's settings as JSON, over those that Triton always gives."""
    defaults = {
        "auto-complete-config": json.dumps(source.auto_complete),
        "default-max-batch-size": "4",
        "min-compute-capability": "6.000000",
    }
    return json.dumps({"cmdline": defaults | dict(source.settings)}).encode()
