"""Runs a model.py: calls its TritonPythonModel, and turns what that returns into each request's outcome."""

import importlib
import inspect
import json
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from despina.core.config import ModelConfig
from despina.core.errors import Code, ServingError
from despina.core.parameters import MAX_CONCURRENT_BATCHES, PAD_BATCH_TO, PAD_INPUTS, SHARE_WEIGHTS
from despina.runtime.backend import Batch, Deferred, InstanceRunner, InstanceSpec, ModelSource, Outcome
from despina.runtime.backends.python.model_import import import_model
from despina.runtime.backends.python.overlapped import OverlappedBatch
from despina.runtime.gpu import pinning
from despina.runtime.pb_utils.model_config import ModelConfig as HookConfig
from despina.runtime.pb_utils.request import InferenceRequest, build_request, open_decoupled_sender
from despina.runtime.pb_utils.response import InferenceResponse, outcome_of

if TYPE_CHECKING:
    from despina.runtime.backends.python.event_loop import EventLoopThread

_CLASS_NAME = "TritonPythonModel"
_STACKED = "execute_stacked"
_HOOKS = ("is_ready", "sequence_expired")


class PythonBackend:
    """The `python` backend. It imports the model's class once, and makes an object of it for each instance."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._own_module = source.implementation.partition(":")[2]
        module = importlib.import_module(self._own_module) if self._own_module else import_model(source)
        self._model_class = _find_model_class(module, source)
        self._shared_model: Any = None

    def inspect(self, auto_complete: bool) -> dict[str, Any]:
        hook = getattr(self._model_class, "auto_complete_config", None)
        is_async = inspect.iscoroutinefunction(getattr(self._model_class, "execute", None))
        findings = {"stacked": hasattr(self._model_class, _STACKED), "async": is_async}
        if not (hook and (auto_complete or self._own_module)):
            return findings
        completed = hook(HookConfig(json.dumps(self._source.config.json)))
        if not isinstance(completed, HookConfig):
            raise _internal_error(
                f"auto_complete_config returned {_describe_type(completed)}; return the config that it was given"
            )
        return {**findings, "config": completed.as_dict()}

    def create_instance(self, config: ModelConfig, spec: InstanceSpec) -> InstanceRunner:
        if self._shared_model is None:
            model = self._initialize(config, spec)
            finalize = getattr(model, "finalize", lambda: None)
            self._shared_model = model if config.switch(SHARE_WEIGHTS, default=False) else None
        else:  # in a fork of the worker that has initialized the model, and will finalize it
            model, finalize = self._shared_model, lambda: None
        is_stacked = hasattr(model, _STACKED) and not config.is_decoupled
        if not (is_stacked or hasattr(model, "execute")):
            raise _internal_error(f"{_STACKED} gives one response, so a decoupled model needs execute(self, requests)")
        if config.max_concurrent_batches > 1 and is_stacked:
            fix = "replace it with `async def execute`, or raise the count in instance_group instead"
            raise _internal_error(f"the parameter '{MAX_CONCURRENT_BATCHES}' cannot go with {_STACKED}; {fix}")
        if config.max_concurrent_batches > 1 and not inspect.iscoroutinefunction(model.execute):
            fix = "write that, or raise the count in instance_group instead"
            raise _internal_error(f"the parameter '{MAX_CONCURRENT_BATCHES}' needs `async def execute`; {fix}")
        instance = (_stacked_instance if is_stacked else PythonInstance)(model, config, finalize)
        if PAD_INPUTS in config.parameters or PAD_BATCH_TO in config.parameters:
            from despina.runtime.execution.padding import with_padding  # it brings all that stacks batches

            return with_padding(instance, config)
        return instance

    def _initialize(self, config: ModelConfig, spec: InstanceSpec) -> Any:
        """Returns a new object of the model's class, on which `initialize` has run."""
        gpu = spec.gpu
        model = self._model_class()
        if hasattr(model, "initialize"):
            arguments = {
                "model_config": json.dumps(config.json),
                "model_instance_kind": spec.kind,
                "model_instance_name": spec.name,
                "model_instance_device_id": str(pinning.device_of(gpu) if gpu else 0),
                "model_instance_physical_device_id": str(gpu.index) if gpu else "",
                "model_instance_device_uuid": gpu.uuid if gpu else "",
                "model_repository": str(self._source.directory),
                "model_version": str(self._source.version),
                "model_name": self._source.name,
            }
            model.initialize(arguments)
        return model


class PythonInstance:
    """One TritonPythonModel object, whose `execute` may be plain or async, and decoupled or not."""

    keeps_outputs = True

    def __init__(self, model: Any, config: ModelConfig, finalize: Callable[[], None]) -> None:
        self._model = model
        self._finalize = finalize
        self._model_name = config.name
        self._decoupled = config.is_decoupled
        sequences = config.sequence_batching
        self._has_sequences = sequences is not None
        # An iterative sequence ends with a batch that does not reschedule it, so its batch waits for the coroutine.
        is_iterative = bool(sequences and sequences.iterative_sequence)
        self._overlaps = not (is_iterative or MAX_CONCURRENT_BATCHES in config.parameters)  # a limit of 1 is one too
        self._loop: EventLoopThread | None = None
        self.needs_own_thread = inspect.iscoroutinefunction(model.execute)  # its caller's loop would have to wait
        self.hooks: Mapping[str, Callable[..., object]] = _find_hooks(model)
        self.takes_gpu_inputs = not config.switch("FORCE_CPU_ONLY_INPUT_TENSORS", default=True)

    def execute(self, batch: Batch) -> Sequence[Outcome]:
        """Calls the model's `execute` on the requests that can be decoded. Returns an outcome for every request."""
        requests, refusals = _build_requests(batch)
        count = len(requests)  # the model may change the list

        batch.mark_model_start()
        if self._decoupled:
            responses: Sequence[Any] = self._execute_decoupled(requests, batch)
        else:
            responses = self._model.execute(requests) if requests else []
            if responses is None:
                kept, requests = [*map(weakref.ref, requests)], []
                _give_senders_to(kept)
            if type(responses) is not list:
                result = self._ensure_loop().run(responses) if isinstance(responses, Awaitable) else responses
                responses = self._resolve_responses(result, count, batch)
        return self._to_outcomes(responses, count, refusals, batch)

    async def execute_on_loop(self, batch: Batch) -> Sequence[Outcome]:
        """Does what `execute` does, as one of several tasks on the instance's event loop."""
        requests, refusals = _build_requests(batch)
        count = len(requests)
        batch.mark_model_start()
        for request in requests if self._decoupled else ():
            open_decoupled_sender(request)
        result = await self._model.execute(requests) if requests else []
        responses = [None] * count if self._decoupled else self._resolve_responses(result, count, batch)
        return self._to_outcomes(responses, count, refusals, batch)

    def start_loop(self, slots: Sequence[int]) -> "EventLoopThread":
        """Starts and returns the event loop, which is to run the batches of `slots`."""
        return self._ensure_loop(slots)

    def _to_outcomes(
        self, responses: Sequence[Any], count: int, refusals: dict[int, ServingError], batch: Batch
    ) -> list[Outcome]:
        """Returns the outcomes of a batch whose model has returned `responses` for the `count` that it was given."""
        batch.mark_model_end()
        if len(responses) != count:
            raise self._wrong_result_error(f"{len(responses)} responses to {count} requests")
        if refusals:
            remaining = iter(responses)
            responses = [refusals.get(position) or next(remaining) for position in range(len(batch.requests))]
        outcomes: list[Outcome] = []
        for response in responses:
            if type(response) is InferenceResponse and not (batch.senders or batch.rescheduled):
                outcomes.append(outcome_of(response))
            else:
                outcomes.append(self._unusual_outcome(response, batch, len(outcomes)))
        return outcomes

    def close(self) -> None:
        """Waits for running coroutines, calls the model's `finalize`, and closes the event loop."""
        if self._loop:
            self._loop.close(self._finalize)
        else:
            self._finalize()

    def _ensure_loop(self, slots: Sequence[int] = ()) -> "EventLoopThread":
        if self._loop is None:
            from despina.runtime.backends.python.event_loop import EventLoopThread

            self._loop = EventLoopThread(slots)
        return self._loop

    def _unusual_outcome(self, response: object, batch: Batch, position: int) -> Outcome:
        """Returns the outcome of a request that has a sender, was rescheduled, or got no plain InferenceResponse."""
        sender = (batch.senders or {}).get(position)
        if sender and sender.ended:
            return Deferred.WITH_SENDER
        if response is None and position in batch.rescheduled:
            if sender:
                sender.mark_rescheduled()
            return Deferred.RESCHEDULED
        if response is None and sender:
            return Deferred.WITH_SENDER
        if sender:
            sender.discard()
        if position in batch.rescheduled:
            return self._wrong_result_error("a response, rather than None, for a request that it rescheduled")
        if isinstance(response, InferenceResponse):
            return outcome_of(response)
        if isinstance(response, ServingError):
            return response
        return self._wrong_result_error(f"{_describe_type(response)} in place of a response")

    def _execute_decoupled(self, requests: list[InferenceRequest], batch: Batch) -> list[None]:
        """Gives each request a response sender, and calls `execute`. Returns None for each: the senders answer."""
        senders = {request._position: open_decoupled_sender(request) for request in requests}
        responses = [None] * len(requests)
        result = self._model.execute(requests) if requests else None
        if result is None:
            return responses
        if isinstance(result, Awaitable):
            if self._overlaps:
                overlapped = OverlappedBatch(batch, senders, self._model_name, self._has_sequences)
                self._ensure_loop().start(result, overlapped.end)
            else:
                self._ensure_loop().run(result)
        elif not (isinstance(result, list) and all(each is None for each in result)):
            raise _internal_error(
                f"execute of the decoupled model '{self._model_name}' returned {_describe_type(result)}; "
                "it must return None, and answer through request.get_response_sender()"
            )
        return responses

    def _resolve_responses(self, result: Any, count: int, batch: Batch) -> Sequence[Any]:
        """Turns a result of `execute` into the responses. It may be None if senders answer or all are rescheduled."""
        if result is None and (batch.senders or batch.rescheduled):
            return [None] * count
        if not isinstance(result, (list, tuple)):
            raise self._wrong_result_error(_describe_type(result))
        return result

    def _wrong_result_error(self, what: str) -> ServingError:
        return _internal_error(
            f"execute of model '{self._model_name}' returned {what}; "
            "it must return a list with one pb_utils.InferenceResponse for each request"
        )


def _stacked_instance(model: Any, config: ModelConfig, finalize: Callable[[], None]) -> InstanceRunner:
    """Makes the instance for a model with `execute_stacked`, which takes and returns a whole batch's arrays."""
    from despina.runtime.backends.native import make_stacked_instance

    method = getattr(model, _STACKED)
    if inspect.iscoroutinefunction(method):
        raise _internal_error(f"{_STACKED} cannot be async; make it a plain method, or write `async def execute`")

    def run(inputs: dict[str, Any], wanted: Sequence[str]) -> Any:
        # The model may write to its inputs, and a batch that fails is run again with them.
        return method({name: array.copy() for name, array in inputs.items()})

    instance = make_stacked_instance(config, run, finalize, keeps_outputs=True, takes_gpu_inputs=False)
    instance.hooks = _find_hooks(model)
    return instance


def _build_requests(batch: Batch) -> tuple[list[InferenceRequest], dict[int, ServingError]]:
    """Returns the requests that can be decoded, and the errors of the others by their positions."""
    requests = []
    refusals: dict[int, ServingError] = {}
    for position, work in enumerate(batch.requests):
        try:
            requests.append(build_request(work, batch, position))
        except ServingError as error:
            refusals[position] = error.detached()
    return requests, refusals


def _give_senders_to(requests: "Sequence[weakref.ref[InferenceRequest]]") -> None:
    """Opens a sender for each request that the model has kept, since its own thread may ask for one after the batch."""
    for each in requests:
        if request := each():
            request.get_response_sender()


def _find_hooks(model: Any) -> dict[str, Callable[..., object]]:
    return {name: hook for name in _HOOKS if callable(hook := getattr(model, name, None))}


def _find_model_class(module: ModuleType, source: ModelSource) -> Any:
    model_class = getattr(module, _CLASS_NAME, None)
    if model_class is None:
        raise _internal_error(f"{source.file} has no class {_CLASS_NAME}; give the model's class that name")
    if not (hasattr(model_class, "execute") or hasattr(model_class, _STACKED)):
        raise _internal_error(f"{_CLASS_NAME} in {source.file} has no method execute(self, requests); add one")
    return model_class


def _describe_type(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _internal_error(message: str) -> ServingError:
    return ServingError(Code.INTERNAL, message)
