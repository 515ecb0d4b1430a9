"""The task of generating text."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from despina.core.system.huge_pages import use_huge_pages
from despina.runtime import scope
from despina.runtime.backends import import_framework
from despina.runtime.backends.hub.instance import Instance
from despina.runtime.backends.llm import io_tensors
from despina.runtime.backends.llm.options import refuse_max_batch_size
from despina.runtime.failures import report_exception
from despina.runtime.pb_utils.request import InferenceRequest

if TYPE_CHECKING:  # they import PyTorch
    from despina.runtime.backends.llm.generation import Generation
    from despina.runtime.backends.llm.reply import ReplyPlan

T = TypeVar("T")

_MOST_AWAITING_GRAMMARS = 16  # requests; those after them stay in the server's queue


class TextGeneration:
    """A decoupled Python model that loads a language model, and hands each request to an LlmEngine."""

    complete_config = staticmethod(io_tensors.complete_config)

    def initialize(self, arguments: Mapping[str, str]) -> None:
        instance = Instance.read(arguments)
        worker_model = instance.worker_model
        source, config, options, device = worker_model.source, instance.config, instance.options, instance.device
        options = replace(options, chat_template=options.chat_template or source.settings.get("chat_template"))
        refuse_max_batch_size(config)
        import_framework("llguidance", extra="llm")
        from despina.runtime.backends.llm import engine, loading, metrics, outputs, requests
        from despina.runtime.backends.pytorch import heap

        def load() -> loading.LoadedLlm:
            sharing = sum(group.count for group in config.instance_group)
            with instance.in_thread():
                budget = loading.gpu_budget_for(device, f"{source.namespace}/{worker_model.label}")
                try:
                    return loading.load(options, source.file.parent, device, sharing, budget)
                except BaseException:
                    if budget:  # a worker group's process lives on
                        budget.close()
                    raise

        loaded = _run_on_temporary_thread(load)
        if device.type == "cpu":
            heap.keep_freed_memory()
            if not source.in_server:
                use_huge_pages()
        self._reader = requests.RequestReader(loaded, options.seed, is_vllm_format=source.file.suffix == ".json")
        self._refuse: Any = outputs.send_error
        self._engine = engine.LlmEngine(loaded, metrics.LlmMetrics(arguments), instance.in_thread)
        self._worker_model = worker_model
        self._grammar_thread = ThreadPoolExecutor(1, "llm-grammars")  # so that requests without a grammar need not wait
        self._grammar_slots = threading.Semaphore(_MOST_AWAITING_GRAMMARS)

    def execute(self, requests: list[InferenceRequest]) -> None:
        for request in requests:
            self._engine.require_running()
            with self._refusing_on_error(request):
                if not (read := self._reader.read(request)):
                    continue
                generation, plan = read
                if plan.is_constrained:
                    self._grammar_slots.acquire()
                    self._grammar_thread.submit(self._constrain_and_add, request, generation, plan)
                else:
                    self._engine.add(generation)
                self._engine.wait_for_room()

    def finalize(self) -> None:
        self._grammar_thread.shutdown(cancel_futures=True)
        self._engine.close()

    def _constrain_and_add(self, request: InferenceRequest, generation: "Generation", plan: "ReplyPlan") -> None:
        self._grammar_slots.release()
        with scope.acting_for(self._worker_model), self._refusing_on_error(request):
            self._reader.constrain(generation, plan)
            self._engine.add(generation)

    @contextlib.contextmanager
    def _refusing_on_error(self, request: InferenceRequest) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._refuse(request.get_response_sender(), report_exception(error, "cannot read the request"))


def _run_on_temporary_thread(work: Callable[[], T]) -> T:
    """Returns the result of `work`, run on a new thread so that its OpenMP thread pool ends with it.

    With more pool threads than cores, even idle ones, GNU OpenMP lets the busy pool sleep after every operation.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="llm-load", daemon=True).start()
    return outcome.result()
