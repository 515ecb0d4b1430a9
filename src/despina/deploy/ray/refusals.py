"""Refuses the flags, models and requests that cannot work when Ray may send any request to any replica."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from despina.api.engine_thread import read_flags
from despina.core.errors import Code, ServingError, invalid, listing
from despina.core.system.secret_variables import GRPC_RESTRICTIONS_VARIABLE, HTTP_RESTRICTIONS_VARIABLE, KEY_VARIABLE
from despina.engine.engine import Engine
from despina.engine.inference.context import Api, RequestContext
from despina.engine.options import EngineOptions
from despina.flags.serve import ServeOptions
from despina.repository.config.faults import ConfigError
from despina.repository.definition import read_written_config
from despina.repository.layout import find_models

_ONE_REPLICA = "under Ray Serve, since it would reach only one replica"
_CHANGES = {
    Api.MODEL_REPOSITORY: f"failed to load or unload: it is not supported {_ONE_REPLICA}; deploy the application anew",
    Api.SHARED_MEMORY: f"shared memory is not supported {_ONE_REPLICA}; send the tensors in the request",
    Api.LOGGING: f"a change of log settings is not supported {_ONE_REPLICA}; deploy with the --log-* flags",
    Api.TRACE: f"a change of trace settings is not supported {_ONE_REPLICA}; deploy with --trace-config",
}
NO_GRPC_STREAMS = "ModelStreamInfer is not supported under Ray Serve; use ModelInfer, or generate_stream over HTTP"


def state_change_error(context: RequestContext, api: Api) -> ServingError:
    """Returns the error for a request to change a replica's state. An unauthorised caller gets only the denial."""
    return context.denied.get(api) or ServingError(Code.UNSUPPORTED, _CHANGES[api])


def check_options(options: ServeOptions) -> None:
    """Refuses the flags that a replica cannot honour: those for ports, shared memory and polling."""
    given, usual = options.endpoints, read_flags(["--model-repository=."]).endpoints
    # Ignoring these would leave a port open, or unencrypted, that the user believes is not.
    if (
        (given.http, given.grpc, given.rules) != (usual.http, usual.grpc, usual.rules)
        or given.metrics not in (None, usual.metrics)
        or given.openai
        or given.sagemaker
        or given.vertex
        or given.compress_grpc_responses
    ):
        raise invalid(
            "a replica opens no port, so the flags for ports, TLS, connections and gRPC compression cannot hold; "
            "leave them out, and set Ray's http_options and grpc_options"
        )
    if options.engine.allow_client_shm:
        raise invalid(f"--allow-client-shm: {_CHANGES[Api.SHARED_MEMORY]}")
    if options.engine.control_mode == "on-demand":
        raise invalid(
            "--model-control-mode=on-demand is not supported under Ray Serve, since a replica checks its models as it "
            "starts; leave it out, or name the models with --model-control-mode=explicit and --load-model"
        )
    if options.engine.control_mode == "poll":
        raise invalid(
            "--model-control-mode=poll is not supported under Ray Serve, since each replica would change at its own "
            "time; leave it out, and deploy the application anew to change its models"
        )


def guarded_apis(options: ServeOptions) -> dict[str, list[str]]:
    """Returns the APIs that need a secret, by the variable that can give it. Ray logs this, so it holds no secret."""
    endpoints = options.endpoints
    ports = {HTTP_RESTRICTIONS_VARIABLE: endpoints.http_access, GRPC_RESTRICTIONS_VARIABLE: endpoints.grpc_access}
    return {KEY_VARIABLE: [api.value for api in Api if endpoints.api_key and api is not Api.HEALTH]} | {
        variable: sorted(api.value for each in port.restrictions for api in each.apis)
        for variable, port in ports.items()
    }


def check_guards(expected: Mapping[str, Sequence[str]], options: ServeOptions) -> None:
    """Refuses a replica that would leave open an API which was guarded where the application was built."""
    for variable, guarded in guarded_apis(options).items():
        if unguarded := [api for api in expected[variable] if api not in guarded]:
            raise invalid(
                f"{variable} was set where the application was built, but not so for this replica, which would let "
                f"anyone use {listing(unguarded)}; set it on every node"
            )


def check_local_configs(repositories: Iterable[str], options: EngineOptions) -> None:
    """Refuses sequence models whose configs can be read from here. The replicas check the rest, and any other fault."""
    names = []
    for repository in repositories:
        if "://" in repository:
            continue
        with contextlib.suppress(ServingError):
            for model in find_models([Path(repository)]):
                if options.startup_models is None or model.name in options.startup_models:
                    with contextlib.suppress(ConfigError):
                        if read_written_config(model, options.config)[0].HasField("sequence_batching"):
                            names.append(model.name)
    _refuse_sequences(names)


def check_loaded_models(engine: Engine) -> None:
    """Refuses a replica that has loaded a sequence model."""
    models = engine.registry.serving_models()
    _refuse_sequences([model.name for model in models if model.definition.config.has_sequences])


def _refuse_sequences(names: list[str]) -> None:
    if names:
        raise ServingError(
            Code.UNSUPPORTED,
            f"models with sequence_batching cannot be deployed on Ray Serve: {listing(dict.fromkeys(names))}. "
            "A sequence's state is in one replica, and Ray sends each request to any. Serve them with `despina serve`, "
            "and leave them out here: from the repository, or with --model-control-mode=explicit and --load-model",
        )
