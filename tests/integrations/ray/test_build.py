"""What needs no cluster: `build` and its arguments, and the stand-in for a connection."""

import asyncio

import pytest

from despina.core.errors import ServingError
from tests.support.repositories import python_model

SEQUENCES = 'max_batch_size: 1 input [{ name: "X" data_type: TYPE_INT32 dims: [1] }] sequence_batching {}'


# Importing Ray Serve warns. It is put off until a test runs, since every xdist process collects this file.
pytestmark = pytest.mark.filterwarnings("ignore::pydantic.warnings.PydanticDeprecationWarning")


def build(args):
    from despina.deploy.ray import build

    return build(args)


def deployment(**args):
    return build(args)._bound_deployment


def test_strings_and_values_mean_the_same():
    numbers = {"num_cpus": 2, "num_gpus": 0.5, "min_replicas": 0, "max_replicas": 3, "target_queue_depth": 100}
    from_file = deployment(model_repository=["a", "s3://b/c"], flags=["--id", "x y"], **numbers)
    from_line = deployment(model_repository="a,s3://b/c", flags="--id 'x y'", **{k: str(v) for k, v in numbers.items()})
    for made in (from_file, from_line):
        assert made.init_args == (["--model-repository=a", "--model-repository=s3://b/c", "--id", "x y"],)
        assert made.ray_actor_options == {"num_cpus": 2, "num_gpus": 0.5}
        scaling = made._deployment_config.autoscaling_config
        assert (scaling.min_replicas, scaling.max_replicas, scaling.target_ongoing_requests) == (0, 3, 100)
        assert made.max_ongoing_requests == 400


@pytest.mark.parametrize("flag", ["--hub", "--llm"])
def test_a_hugging_face_model_needs_no_repository(flag):
    assert deployment(flags=f"{flag} some/model").init_args == ([flag, "some/model"],)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"max_replica": "2"}, "unknown argument 'max_replica' .did you mean 'max_replicas'"),
        ({"model_repository": []}, "model_repository=DIR is required"),
        ({"model_repository": "a,"}, "model_repository must be a folder"),
        ({"model_repository": 3}, "model_repository must be a folder"),
        ({"num_cpus": "many"}, "num_cpus must be a number"),
        ({"num_cpus": "nan"}, "num_cpus must be a number"),
        ({"num_gpus": True}, "num_gpus must be a number"),
        ({"num_gpus": "1.5"}, "a part of one GPU, or whole ones"),
        ({"min_replicas": "1.5"}, "min_replicas must be a whole number from 0"),
        ({"max_replicas": 0}, "max_replicas must be a whole number from 1"),
        ({"min_replicas": 3, "max_replicas": 2}, "make it at least 3"),
        ({"target_queue_depth": "0"}, "must be above 0"),
        ({"flags": {"id": "x"}}, "a list of strings"),
        ({"flags": "--id 'x"}, "quote them as for a shell"),
        ({"flags": "--log-verbos=1 --nonsense"}, "unknown flag '--"),
        ({"flags": "--http-port=9000"}, "opens no port"),
        ({"flags": "--openai-port=9000"}, "opens no port"),
        ({"flags": "--allow-grpc=false"}, "opens no port"),
        ({"flags": "--allow-sagemaker=true"}, "opens no port"),
        ({"flags": "--allow-client-shm=true"}, "only one replica"),
        ({"flags": "--model-control-mode=poll"}, "deploy the application anew"),
    ],
)
def test_wrong_arguments(args, words):
    with pytest.raises(ValueError, match=words):
        build({"model_repository": "models", **args})


def test_a_secret_among_the_flags_gets_a_warning():
    with pytest.warns(UserWarning, match="set DESPINA_HTTP_RESTRICTED_API on every node") as caught:
        build({"model_repository": "models", "flags": "--http-restricted-api trace:admin=hush"})
    assert "hush" not in str([each.message for each in caught])


def test_a_replica_whose_node_lacks_a_restriction_refuses_to_start(monkeypatch):
    monkeypatch.setenv("DESPINA_GRPC_RESTRICTED_PROTOCOL", "trace,logging:admin=hush")
    made = deployment(model_repository="models")
    assert "hush" not in str((made.init_args, made.init_kwargs))

    from despina.deploy.ray.replica import Replica

    monkeypatch.setenv("DESPINA_GRPC_RESTRICTED_PROTOCOL", "trace:admin=hush")
    with pytest.raises(ServingError, match=r"DESPINA_GRPC_RESTRICTED_PROTOCOL was set .* anyone use 'logging'"):
        Replica(*made.init_args, **made.init_kwargs)


def test_sequence_models_are_refused_unless_they_are_left_out(tmp_path):
    python_model(tmp_path, "broken", "no config at all {")  # for the replica to report
    python_model(tmp_path, "counter", SEQUENCES)
    with pytest.raises(ValueError, match=r"sequence_batching .* 'counter'\. A sequence's state is in one replica"):
        build({"model_repository": tmp_path})
    build({"model_repository": tmp_path, "flags": "--model-control-mode=explicit --load-model=broken"})


def test_a_stream_is_congested_until_ray_has_taken_it():
    from despina.frontends.http.detached import DetachedConnection, ResponsePiece

    async def scenario():
        pieces, pressures = [], []
        connection = DetachedConnection(None, None, pieces.append)
        stream = connection.respond_streaming(b"start")
        stream.on_pressure = lambda: pressures.append(stream.congested)
        stream.write(b"a" * 40_000)
        stream.write(b"b" * 40_000)
        await asyncio.sleep(0)
        assert pieces == [ResponsePiece(b"start", b"a" * 40_000 + b"b" * 40_000, False)] and pressures == [True]
        connection.taken(80_000)
        assert pressures == [True, False]
        stream.write(b"c")
        stream.end()
        await asyncio.sleep(0)
        assert pieces[1:] == [ResponsePiece(b"", b"c", True)]

    asyncio.run(scenario())
