"""Runs a SavedModel or a GraphDef on TensorFlow. A worker's instances share one session, unless the graph has state.

The paths for a GPU have not run on one.
"""

import contextlib
import logging
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any

from despina.backend import Backend, BackendError, Description, Instance, Model, Run, Step
from despina.core.errors import listing, quote
from despina.core.log import logger
from despina.runtime.backends import import_framework
from despina.runtime.backends.tensorflow import nodes, tensors, variables
from despina.runtime.backends.tensorflow.batch_rows import sized_by_values
from despina.runtime.backends.tensorflow.model_file import read_model_file
from despina.runtime.backends.tensorflow.options import SHARE_COUNT, TensorFlowOptions
from despina.runtime.backends.tensorflow.session import GraphSession, LoadedGraph, summarize_error

_UNKNOWN_OPERATION = re.compile(r"Op type not registered '([^']*)'")
_MISSING_ASSET = re.compile(r".*/(assets/.*); No such file or directory")


def import_tensorflow() -> ModuleType:
    """Imports TensorFlow, quiet unless the log is verbose, and with a pool of intra-op threads for each session."""
    if not logger.isEnabledFor(logging.DEBUG):  # it writes to standard error, past the log's flags
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "true")  # or a worker group's first model sizes it for all
    return import_framework("tensorflow", extra="tensorflow")


preload = import_tensorflow  # in a template


class TensorFlowBackend(Backend):
    """The `tensorflow` backend.

    Variables that the graph writes to are put back before each run, or under sequence batching kept for each sequence.
    A graph with control inputs looks after them itself.
    """

    reuses_outputs = True  # an output may be the very memory of an input, a constant or a variable
    keeps_state = False

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._tf = import_tensorflow()
        self._options = TensorFlowOptions(model)
        with self._load_errors():
            self._load_op_libraries()
            self._loaded = self._load_graph()
            self._sessions = [GraphSession(self._tf, self._loaded)]
        if model.kind == "GPU" and not self._sessions[0].has_gpu:
            problem = "TensorFlow cannot use the GPU; pip install 'tensorflow[and-cuda]'"
            if not model.gpu_is_optional:
                raise BackendError(f"{problem}, or write KIND_CPU")
            logger.warning("this model runs on the CPU, though it was given a GPU: %s", problem)
        self._instances = 0
        self._lock = threading.Lock()

    def _load_op_libraries(self) -> None:
        operations = self.model.typed_config.model_operations
        for library in operations.op_library_filename if operations else ():
            try:
                self._tf.load_op_library(library)
            except self._tf.errors.OpError as error:
                raise BackendError(f"model_operations: cannot load {quote(library)}: {error.message}") from None

    def _load_graph(self) -> LoadedGraph:
        """Imports the file's graph, and finds out its tensors, its state, and which outputs cannot be split."""
        tf, config = self._tf, self.model.typed_config
        session_config = self._options.make_session_config(tf)
        file = read_model_file(tf, self.model, self._options)
        with (graph := tf.Graph()).as_default():
            tf.graph_util.import_graph_def(file.graph_def, name="")
        if file.signature is None:
            inputs, outputs = tensors.graph_def_ports(graph, config)
        else:
            inputs, outputs = tensors.signature_ports(graph, file.signature, config)
        self._description = Description(
            [each.info for each in inputs.values()], [each.info for each in outputs.values()]
        )

        served = tensors.declared_names(config)[1] if config.output else outputs
        outputs = {name: port for name, port in outputs.items() if name in served and port.is_servable}
        fed = {name: port.tensor for name, port in inputs.items() if port.is_servable}
        # What lies behind an optional input runs if a request leaves it out.
        required = [tensor for name, tensor in fed.items() if not inputs[name].info.optional]
        running = nodes.unfold(graph, file.graph_def, required, [port.tensor for port in outputs.values()])
        generated = {name for entry in config.batch_input for name in entry.target_name}  # from shapes alone
        resized = sized_by_values(running, [tensor.name for name, tensor in fed.items() if name not in generated])
        self._unsplittable = {name for name, port in outputs.items() if port.tensor.name in resized}
        with graph.as_default():  # a tensor that is fed cannot be fetched
            for name, port in outputs.items():
                if any(port.tensor is each for each in fed.values()):
                    outputs[name] = replace(port, tensor=tf.identity(port.tensor))
        access = self._plan_state(graph, running)
        return LoadedGraph(graph, session_config, file.setup, inputs, outputs, access, self.keeps_state or bool(access))

    def _plan_state(self, graph: Any, running: list[nodes.Node]) -> variables.VariableAccess | None:
        """Decides who looks after the graph's state. Returns access to the variables that this backend has to."""
        config = self.model.typed_config
        written, fills = variables.written_variables(running), variables.fills_containers(running)
        knows_sequences = bool(config.control_inputs)
        self.keeps_state = fills or (knows_sequences and bool(written))
        if fills and not knows_sequences:
            logger.warning("the graph changes a lookup table or a queue, so one request can see what another left")
        if self.keeps_state and (knows_sequences or not written):
            return None
        reason = "each instance needs its own variables" if written else "all instances share one session"
        self._options.warn_if_set(SHARE_COUNT, reason)
        if written and not config.has_sequences:
            names = listing(name.removesuffix(":0") for name in written)
            logger.warning(
                "the graph writes to %s, which each run finds as loaded; to keep state, use sequences", names
            )
        return variables.VariableAccess(self._tf, graph, written) if written else None

    @contextlib.contextmanager
    def _load_errors(self) -> Iterator[None]:
        try:
            yield
        except (self._tf.errors.OpError, ValueError, RuntimeError) as error:
            detail = summarize_error(error)
            if unknown := _UNKNOWN_OPERATION.search(detail):
                fix = "name its library in model_operations { op_library_filename: ... }"
                detail = f"it has no operation {quote(unknown[1])}; {fix}"
            elif missing := _MISSING_ASSET.match(detail):
                detail = f"it lacks {missing[1]}; copy the whole SavedModel"
            raise BackendError(f"TensorFlow cannot load {self.model.path}: {detail}") from None

    def describe(self) -> Description:
        return self._description

    def has_batch_rows(self, output: str) -> bool | None:
        return False if output in self._unsplittable else None

    def create_instance(self, instance: Instance) -> Run:
        session = self._session_for(instance)
        return session.run_from_initial_state if self._loaded.variables else session.run

    def create_sequence_instance(self, instance: Instance) -> Step | None:
        return self._session_for(instance).run_step if self._loaded.variables else None

    def _session_for(self, instance: Instance) -> GraphSession:
        """Returns the next instance's session. With state, MAX_SESSION_SHARE_COUNT instances get one between them."""
        share_count = 1 if self._loaded.variables else self._options.share_count
        with self._lock, self._load_errors():
            if self._loaded.has_state and self._instances >= share_count * len(self._sessions):
                self._sessions.append(GraphSession(self._tf, self._loaded))
            self._instances += 1
            self._sessions[-1].prepare(list(set(tensors.declared_names(instance.typed_config)[0])))
            return self._sessions[-1]

    def close(self) -> None:
        for session in self._sessions:
            session.close()
