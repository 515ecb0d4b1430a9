"""The entry point of the `llm` backend, which the Python backend runs as if it were a model.py."""

import importlib
from collections.abc import Mapping
from typing import Protocol

from despina.runtime import scope
from despina.runtime.backends import import_framework
from despina.runtime.backends.llm.options import read_options
from despina.runtime.pb_utils.model_config import ModelConfig
from despina.runtime.pb_utils.request import InferenceRequest
from despina.runtime.pb_utils.response import InferenceResponse

# The class of each task, under despina.runtime.backends. Only the one that a model needs is imported.
_CLASSES = {
    "generate": "llm.model:TextGeneration",
    "embed": "hub.embedding:Embedding",
    "score": "hub.scoring:Scoring",
    "transcription": "hub.transcription:Transcription",
}


class Task(Protocol):
    """Serves one task, with the methods of a TritonPythonModel."""

    def complete_config(self, config: ModelConfig) -> ModelConfig: ...

    def initialize(self, arguments: Mapping[str, str]) -> None: ...

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse] | None: ...

    def finalize(self) -> None: ...


class TritonPythonModel:
    """A Python model that hands every call to the class of its model's task."""

    @staticmethod
    def auto_complete_config(config: ModelConfig) -> ModelConfig:
        return _open_task().complete_config(config)

    def initialize(self, arguments: Mapping[str, str]) -> None:
        self._task = _open_task()
        self._task.initialize(arguments)

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse] | None:
        return self._task.execute(requests)

    def finalize(self) -> None:
        self._task.finalize()


def _open_task() -> Task:
    """Returns a new object of the class that serves the current model. Downloads no weights."""
    file = scope.current_model().source.file
    options = read_options(file, warns=False)  # the task's `initialize` warns
    for module in ("torch", "transformers"):  # both first, for a clear error if one is missing
        import_framework(module, extra="llm")
    from despina.runtime.backends.hub.detection import detect_task

    module, _, name = _CLASSES[detect_task(options, file.parent)].partition(":")
    task: Task = getattr(importlib.import_module(f"despina.runtime.backends.{module}"), name)()
    return task
