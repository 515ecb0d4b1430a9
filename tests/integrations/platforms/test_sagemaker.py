"""A single-model endpoint."""

import contextlib
import json
import subprocess
import sys

import pytest

from despina.deploy.sagemaker import read_environment
from tests.integrations.platforms import platform_models
from tests.integrations.platforms.platform_models import REQUEST
from tests.integrations.platforms.router import runtime_client
from tests.support.repositories import python_model
from tests.support.server import request

BINARY = "application/vnd.sagemaker-triton.binary+json"


@pytest.fixture
def endpoint(launch, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*flags, **variables):
            server = launch(
                "sagemaker serve", f"--sagemaker-root={tmp_path}", *flags, SAGEMAKER_BIND_TO_PORT="0", **variables
            )
            return server, stack.enter_context(runtime_client(server.platform, tmp_path))

        yield start


def test_json_and_binary_through_boto3(endpoint, tmp_path):
    platform_models.multiplier(tmp_path / "model", "triple", 3)
    server, client = endpoint()
    assert (server.http_address, server.grpc_address, server.metrics_address) == (None, None, None)
    assert request(server.platform, "GET", "/ping").status == 200

    reply = client.invoke_endpoint(EndpointName="e", ContentType="application/json", Body=json.dumps(REQUEST))
    assert json.load(reply["Body"])["outputs"][0]["data"] == [3, 6]
    body, size = platform_models.binary_request()
    reply = client.invoke_endpoint(EndpointName="e", ContentType=f"{BINARY};json-header-size={size}", Body=body)
    assert platform_models.binary_output(reply["Body"].read(), reply["ContentType"], BINARY) == [3, 6]

    for content_type, words in ((BINARY, "json-header-size=BYTES"), (f"{BINARY};json-header-size=9999", "9999")):
        with pytest.raises(client.exceptions.ModelError, match=words) as failure:
            client.invoke_endpoint(EndpointName="e", ContentType=content_type, Body=body)
        assert failure.value.response["OriginalStatusCode"] == 400
    for method, path in (("GET", "/invocations"), ("GET", "/v2/health/live"), ("PUT", "/models")):
        reply = request(server.platform, method, path)
        assert (reply.status, "there is no route" in reply.error) == (400, True)


def test_a_bls_model_brings_its_parts_and_no_other(endpoint, tmp_path):
    platform_models.bls_archive(tmp_path / "model", 5)
    python_model(tmp_path / "model", "broken", platform_models.VECTOR, "1 / 0")
    server, _ = endpoint(SAGEMAKER_TRITON_DEFAULT_MODEL_NAME="pipeline")
    assert request(server.platform, "POST", "/invocations", REQUEST).data("Y") == [5, 10]


def test_an_ensemble_serves_whatever_lies_beside_it(endpoint, tmp_path):
    platform_models.crowded_archive(tmp_path / "model", 3)
    server, _ = endpoint()
    assert request(server.platform, "POST", "/invocations", REQUEST).data("Y") == [3, 6]
    assert request(server.platform, "GET", "/ping").status == 200
    assert len(server.workers()) == 2  # the step, and the model that it calls


def test_explain_by_an_invocation_and_by_the_command(endpoint, tmp_path):
    platform_models.ensemble_archive(tmp_path / "model", 3)
    server, client = endpoint()
    reply = client.invoke_endpoint(EndpointName="e", CustomAttributes="other", Body=json.dumps(REQUEST))
    assert json.load(reply["Body"])["outputs"][0]["data"] == [3, 6]
    reply = client.invoke_endpoint(EndpointName="e", CustomAttributes="despina-explain", Body="{}")
    assert [row["name"] for row in json.load(reply["Body"])["models"]] == ["pipeline", "encoder"]
    command = [sys.executable, "-m", "despina", "explain", "encoder", f"--url={server.platform}"]
    assert "encoder version 1" in subprocess.check_output(command, text=True)
    for path in ("/v2/explain", "/v2/status", "/ui", "/ui/page.js"):
        assert request(server.platform, "GET", path).status == 200


def test_generate(endpoint, tmp_path):
    source = """
    class TritonPythonModel:
        def execute(self, requests):
            texts = [np.array([r.inputs()[0].as_numpy()[0].upper()], object) for r in requests]
            return [pb_utils.InferenceResponse([pb_utils.Tensor("text_output", text)]) for text in texts]
    """
    python_model(tmp_path / "model", "shout", platform_models.TEXT, source)
    _, client = endpoint(SAGEMAKER_TRITON_INFERENCE_TYPE="generate")
    assert json.load(client.invoke_endpoint(EndpointName="e", Body='{"text_input": "a"}')["Body"])["text_output"] == "A"


def test_a_stream_is_flushed_event_by_event(endpoint, tmp_path):
    folder = platform_models.talker(tmp_path / "model")
    _, client = endpoint(SAGEMAKER_TRITON_INFERENCE_TYPE="generate_stream")
    reply = client.invoke_endpoint_with_response_stream(EndpointName="e", Body='{"text_input": "first wait"}')
    parts = (json.loads(event["PayloadPart"]["Bytes"].removeprefix(b"data: ")) for event in reply["Body"])
    assert next(parts)["text_output"] == "first"
    (folder / "go").touch()
    assert [part["text_output"] for part in parts] == ["wait"]


def test_the_variables_open_ports_and_pass_flags(endpoint, tmp_path):
    platform_models.multiplier(tmp_path / "model", "triple", 3)
    server, _ = endpoint(
        SAGEMAKER_TRITON_ALLOW_GRPC="true",
        SAGEMAKER_TRITON_ALLOW_METRICS="true",
        SAGEMAKER_TRITON_THREAD_COUNT="8",
        SAGEMAKER_TRITON_ADDITIONAL_ARGS="--id 'my server' --load-model=*",
    )
    assert server.client("grpc").get_server_metadata().name == "my server"
    assert 'model="triple"' in server.metrics()
    assert "--sagemaker-thread-count has no effect" in server.log


@pytest.mark.parametrize(("mode", "status"), [("ready", 400), ("live", 200)])
def test_ping_follows_its_mode(endpoint, tmp_path, mode, status):
    python_model(tmp_path / "model", "broken", platform_models.VECTOR, "1 / 0")
    server, _ = endpoint("--exit-on-error=false", SAGEMAKER_TRITON_PING_MODE=mode)
    assert request(server.platform, "GET", "/ping").status == status


@pytest.mark.parametrize(
    ("names", "variables", "words"),
    [
        (
            ["a"],
            {"TRITON_INFERENCE_TYPE": "chat"},
            "TYPE: expected one of infer, generate, generate_stream, got 'chat'",
        ),
        (["a"], {"TRITON_DEFAULT_MODEL_NAME": "b"}, "holds only 'a'"),
        (["a"], {"BIND_TO_PORT": "http"}, "SAGEMAKER_BIND_TO_PORT: "),
        (["a"], {"TRITON_ADDITIONAL_ARGS": "--fast"}, "ADDITIONAL_ARGS: unknown flag '--fast'"),
        (["a"], {"SAFE_PORT_RANGE": "9000-9100", "TRITON_ALLOW_GRPC": "true"}, "outside SageMaker's safe port range"),
        (["a", "b"], {}, "cannot tell which of the models 'a', 'b'"),
        (["."], {}, "is itself a model"),
        ([], {}, "holds no model"),
    ],
)
def test_a_wrong_setup_stops_the_start(launch, tmp_path, names, variables, words):
    (tmp_path / "model").mkdir()
    for name in names:
        platform_models.multiplier(tmp_path / "model", name, 2)
    variables = {f"SAGEMAKER_{name}": value for name, value in variables.items()}
    server = launch("sagemaker", f"--sagemaker-root={tmp_path}", wait=False, **variables)
    assert server.process.wait(60) == 1
    assert words in server.log


def test_the_flag_alone_adds_the_port_under_the_same_access_rules(launch, tmp_path):
    platform_models.multiplier(tmp_path, "triple", 3)
    restricted = "inference,model-repository,statistics"
    flags = ("--allow-sagemaker=true", "--sagemaker-port=0", f"--http-restricted-api={restricted}:team=ml")
    server = launch("serve", f"--model-repository={tmp_path}", "--api-key=k", *flags)
    key = {"X-API-Key": "k"}
    assert request(server.platform, "GET", "/ping").status == 200
    for method, path in (("POST", "/invocations"), ("POST", "/models/a/invoke"), ("GET", "/models")):
        assert request(server.platform, method, path, REQUEST).status == 401
        assert request(server.platform, method, path, REQUEST, key).status == 403
    assert request(server.platform, "POST", "/invocations", REQUEST, key | {"team": "ml"}).data("Y") == [3, 6]
    asks = {"X-Amzn-SageMaker-Custom-Attributes": "despina-explain"}
    for call in (("GET", "/v2/explain"), ("POST", "/invocations")):
        statuses = [
            request(server.platform, *call, None, asks | each).status for each in ({}, key, key | {"team": "ml"})
        ]
        assert statuses == [401, 403, 200]
    # Outside explicit mode no archive is loaded.
    assert request(server.platform, "DELETE", "/models/a", None, key | {"team": "ml"}).status == 404


def test_a_hugging_face_model_needs_no_archive(monkeypatch):
    monkeypatch.setenv("SAGEMAKER_TRITON_ADDITIONAL_ARGS", "--hub org/a --llm b=org/b")
    monkeypatch.setenv("SAGEMAKER_TRITON_DEFAULT_MODEL_NAME", "a")
    engine = read_environment([]).engine
    assert (engine.repositories, engine.startup_models) == ((), {"a", "b"})
