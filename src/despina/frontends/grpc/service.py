"""The methods of the gRPC port."""

from typing import Any

from despina.core.errors import Code, ServingError
from despina.engine.engine import Engine
from despina.frontends.grpc import calls, health
from despina.frontends.grpc.infer import InferMethod
from despina.frontends.grpc.reflection import reflection_handlers
from despina.frontends.grpc.stream_infer import StreamInferMethod
from despina.transport.grpc import GrpcService

_SERVICE = "inference.GRPCInferenceService"


def kserve_service(engine: Engine, max_input_bytes: int, compress_responses: bool) -> GrpcService:
    return GrpcService(
        unary={
            f"/{_SERVICE}/ModelInfer": InferMethod(engine).handle,
            **calls.unary_handlers(_SERVICE, _methods(engine)),
            **health.health_handlers(engine),
        },
        streaming={
            f"/{_SERVICE}/ModelStreamInfer": StreamInferMethod(engine).open,
            **reflection_handlers([_SERVICE, health.SERVICE]),
        },
        allocate=engine.allocate,
        max_decompressed_bytes=max_input_bytes,
        response_compression=compress_responses,
    )


def _methods(engine: Engine) -> dict[str, calls.Method]:
    async def server_live(request: Any) -> dict[str, Any]:
        return {"live": True}

    async def server_ready(request: Any) -> dict[str, Any]:
        return {"ready": await engine.is_ready()}

    async def server_metadata(request: Any) -> dict[str, Any]:
        return engine.metadata()

    async def model_ready(request: Any) -> dict[str, Any]:
        try:
            return {"ready": await engine.is_model_ready(request.name, request.version)}
        except ServingError as error:
            if error.code is not Code.NOT_FOUND:
                raise
            return {"ready": False}  # clients poll this for a model that is yet to be loaded

    async def model_metadata(request: Any) -> dict[str, Any]:
        return engine.model_metadata(request.name, request.version)

    async def model_config(request: Any) -> dict[str, Any]:
        return {"config": engine.catalog.find(request.name, request.version).definition.message}

    async def model_statistics(request: Any) -> dict[str, Any]:
        return engine.statistics(request.name, request.version)

    async def repository_index(request: Any) -> dict[str, Any]:
        if request.repository_name:
            raise ServingError(Code.UNSUPPORTED, "repository_name is not supported; leave it empty to list all models")
        return {"models": engine.index(request.ready)}

    async def change_model(request: Any) -> dict[str, Any]:
        engine.change_model()

    return {
        "ServerLive": server_live,
        "ServerReady": server_ready,
        "ServerMetadata": server_metadata,
        "ModelReady": model_ready,
        "ModelMetadata": model_metadata,
        "ModelConfig": model_config,
        "ModelStatistics": model_statistics,
        "RepositoryIndex": repository_index,
        "RepositoryModelLoad": change_model,
        "RepositoryModelUnload": change_model,
    }
