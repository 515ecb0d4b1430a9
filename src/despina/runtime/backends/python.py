"""Runs a model.py."""

import importlib
import importlib.machinery
import importlib.util
import json
import sys
from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING, Any

from despina.core.errors import Code, ServingError
from despina.runtime.backend import Batch, Config, InstanceSpec, ModelSource, Outcome, parameters_of
from despina.runtime.pb_utils import context
from despina.runtime.pb_utils.messages import InferenceResponse, outcome_of, received_request
from despina.runtime.pb_utils.model_config import ModelConfig

if TYPE_CHECKING:
    import asyncio

_CLASS_NAME = "TritonPythonModel"


class PythonBackend:
    def __init__(self, source: ModelSource) -> None:
        if "EXECUTION_ENV_PATH" in parameters_of(source.config):
            raise ServingError(
                Code.UNSUPPORTED,
                "the parameter EXECUTION_ENV_PATH is not supported in this version; "
                "install the model's packages beside Despina, and remove the parameter",
            )
        self._source = source
        context.model_dir = str(source.directory / str(source.version))
        self._model_class = _import_model_class(source)

    def inspect(self, auto_complete: bool) -> dict[str, Any]:
        hook = getattr(self._model_class, "auto_complete_config", None)
        if not (auto_complete and hook):
            return {}
        completed = hook(ModelConfig(json.dumps(self._source.config)))
        if not isinstance(completed, ModelConfig):
            raise _mistake(f"auto_complete_config returned {_kind(completed)}; return the config that it was given")
        return {"config": completed.as_dict()}

    def create_instance(self, config: Config, spec: InstanceSpec) -> "PythonInstance":
        model = self._model_class()
        if hasattr(model, "initialize"):
            model.initialize(
                {
                    "model_config": json.dumps(config),
                    "model_instance_kind": spec.kind,
                    "model_instance_name": spec.name,
                    "model_instance_device_id": str(spec.device_id),
                    "model_repository": str(self._source.directory),
                    "model_version": str(self._source.version),
                    "model_name": self._source.name,
                }
            )
        return PythonInstance(model, self._source.name)


class PythonInstance:
    def __init__(self, model: Any, model_name: str) -> None:
        self._model = model
        self._model_name = model_name
        self._loop: asyncio.AbstractEventLoop | None = None
        check = getattr(model, "is_ready", None)
        self.is_ready = check if callable(check) else None

    def execute(self, batch: Batch) -> Sequence[Outcome]:
        requests = []
        refusals: dict[int, ServingError] = {}
        for position, work in enumerate(batch.requests):
            try:
                requests.append(received_request(work, batch, position))
            except ServingError as error:
                refusals[position] = error.detached()
        count = len(requests)  # the model may change the list

        batch.model_starts()
        responses = self._model.execute(requests) if requests else []
        if type(responses) is not list:
            responses = self._resolve(responses)
        batch.model_ends()

        if len(responses) != count:
            raise self._wrong_result(f"{len(responses)} responses to {count} requests")
        outcomes = []
        for response in responses:
            if isinstance(response, InferenceResponse):
                outcomes.append(outcome_of(response))
            else:
                outcomes.append(self._wrong_result(f"{_kind(response)} in place of a response"))
        for position in refusals:
            outcomes.insert(position, refusals[position])
        return outcomes

    def close(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()

    def _resolve(self, result: Any) -> Sequence[Any]:
        if isinstance(result, Awaitable):
            import asyncio  # most workers never need it

            self._loop = self._loop or asyncio.new_event_loop()
            result = self._loop.run_until_complete(result)
        if not isinstance(result, (list, tuple)):
            raise self._wrong_result(_kind(result))
        return result

    def _wrong_result(self, what: str) -> ServingError:
        return _mistake(
            f"execute of model '{self._model_name}' returned {what}; "
            "it must return a list with one pb_utils.InferenceResponse for each request"
        )


def _import_model_class(source: ModelSource) -> Any:
    """Imports the file as `VERSION.model`, so that both `import helper` and `from . import helper` work."""
    version_directory = source.directory / str(source.version)
    sys.path += [str(version_directory), str(source.directory)]
    name = ".".join(source.file.relative_to(source.directory).with_suffix("").parts)
    importlib.import_module(name.rpartition(".")[0])
    loader = importlib.machinery.SourceFileLoader(name, str(source.file))
    spec = importlib.util.spec_from_file_location(name, source.file, loader=loader)
    assert spec
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    model_class = getattr(module, _CLASS_NAME, None)
    if model_class is None:
        raise _mistake(f"{source.file} has no class {_CLASS_NAME}; give the model's class that name")
    if not hasattr(model_class, "execute"):
        raise _mistake(f"{_CLASS_NAME} in {source.file} has no method execute(self, requests); add one")
    return model_class


def _kind(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _mistake(message: str) -> ServingError:
    return ServingError(Code.INTERNAL, message)
