"""The methods other than inference: health, metadata, loading, trace and log settings, and shared memory."""

from typing import Any

from despina.core.errors import Code, ServingError, as_load_failure, invalid, quote
from despina.engine.engine import Engine
from despina.engine.inference.context import Api, RequestContext
from despina.frontends.checks import read_flag, read_load_parameters
from despina.frontends.grpc.calls import Fields, Method
from despina.frontends.grpc.messages import parameter_value, parameter_values

_PARAMETER_FIELDS = {bool: "bool_param", int: "uint32_param", str: "string_param"}


async def _server_ready(engine: Engine, context: RequestContext, request: Any) -> Fields:
    return {"ready": await engine.is_ready(context)}


async def _model_ready(engine: Engine, context: RequestContext, request: Any) -> Fields:
    try:
        return {"ready": await engine.is_model_ready(context, request.name, request.version)}
    except ServingError as error:
        if error.code is not Code.NOT_FOUND:
            raise
        return {"ready": False}  # clients poll this for a model that is yet to be loaded


async def _config(engine: Engine, context: RequestContext, request: Any) -> Fields:
    return {"config": (await engine.model_definition(context, request.name, request.version)).message}


def _statistics(engine: Engine, context: RequestContext, request: Any) -> Fields:
    statistics = engine.statistics(context, request.name, request.version)
    for model in statistics["model_stats"]:
        model.pop("instances", None)  # Triton's message has no field for them
    return statistics


async def _index(engine: Engine, context: RequestContext, request: Any) -> Fields:
    _check_repository(context, request)
    return {"models": await engine.index(context, request.ready)}


async def _load(engine: Engine, context: RequestContext, request: Any) -> None:
    context.require(Api.MODEL_REPOSITORY)  # a caller who may not load gets the plain denial
    with as_load_failure(request.model_name):
        _check_repository(context, request)
        await engine.load(context, request.model_name, *read_load_parameters(request.parameters, _decode_file))


async def _unload(engine: Engine, context: RequestContext, request: Any) -> None:
    _check_repository(context, request)
    dependents = read_flag(parameter_values(request.parameters), "unload_dependents")
    await engine.unload(context, request.model_name, dependents)


def _check_repository(context: RequestContext, request: Any) -> None:
    """Refuses a caller who may not use the repository API, and a request that names one repository."""
    context.require(Api.MODEL_REPOSITORY)  # before anything is said about the request
    if request.repository_name:
        raise ServingError(Code.UNSUPPORTED, "repository_name is not supported; leave it empty to mean all of them")


def _decode_file(key: str, value: object) -> bytes:
    if not isinstance(value, bytes):
        raise invalid(f"parameter {quote(key)} must be the file's content, as a bytes_param")
    return value


def _trace(engine: Engine, context: RequestContext, request: Any) -> Fields:
    changes = {name: list(setting.value) or None for name, setting in request.settings.items()}
    settings = engine.tracer.update_settings(context, request.model_name, changes)
    return {"settings": {name: {"value": [v] if isinstance(v, str) else v} for name, v in settings.items()}}


def _log(engine: Engine, context: RequestContext, request: Any) -> Fields:
    changes = {name: parameter_value(setting) for name, setting in request.settings.items()}
    settings = engine.log_control.update_settings(context, changes)
    return {"settings": {name: {_PARAMETER_FIELDS[type(value)]: value} for name, value in settings.items()}}


def _register(engine: Engine, context: RequestContext, request: Any) -> None:
    engine.shared_memory.register(context, request.name, request.key, request.offset, request.byte_size)


def _unregister(engine: Engine, context: RequestContext, request: Any) -> None:
    engine.shared_memory.unregister(context, request.name)


def _region_status(engine: Engine, context: RequestContext, request: Any) -> Fields:
    return {"regions": {region["name"]: region for region in engine.shared_memory.status(context, request.name)}}


def _cuda_status(engine: Engine, context: RequestContext, request: Any) -> Fields:
    return {"regions": {region["name"]: region for region in engine.shared_memory.cuda_status(context, request.name)}}


METHODS: dict[str, Method] = {
    "ServerLive": lambda engine, context, request: {"live": engine.is_live(context)},
    "ServerReady": _server_ready,
    "ServerMetadata": lambda engine, context, request: engine.metadata(context),
    "ModelReady": _model_ready,
    "ModelMetadata": lambda engine, context, request: engine.model_metadata(context, request.name, request.version),
    "ModelConfig": _config,
    "ModelStatistics": _statistics,
    "RepositoryIndex": _index,
    "RepositoryModelLoad": _load,
    "RepositoryModelUnload": _unload,
    "TraceSetting": _trace,
    "LogSettings": _log,
    "SystemSharedMemoryStatus": _region_status,
    "SystemSharedMemoryRegister": _register,
    "SystemSharedMemoryUnregister": _unregister,
    "CudaSharedMemoryStatus": _cuda_status,
    "CudaSharedMemoryRegister": lambda engine, context, request: engine.shared_memory.register_cuda(context),
    "CudaSharedMemoryUnregister": lambda engine, context, request: engine.shared_memory.unregister_cuda(context),
}
