import pytest

from tests.integrations.platforms import platform_models
from tests.integrations.platforms.platform_models import REQUEST
from tests.support.server import request

BINARY = "application/vnd.vertex-ai-triton.binary+json"
PREDICT, HEALTH = "/v1/endpoints/1/deployedModels/2:predict", "/v1/endpoints/1/deployedModels/2"


@pytest.fixture
def vertex(launch, tmp_path):
    def start(*flags, **variables):
        platform = {"AIP_MODE": "PREDICTION", "AIP_HTTP_PORT": "0", "AIP_STORAGE_URI": str(tmp_path)}
        routes = {"AIP_PREDICT_ROUTE": PREDICT, "AIP_HEALTH_ROUTE": HEALTH}
        return launch("serve", *flags, **(platform | routes | variables))

    platform_models.multiplier(tmp_path, "double", 2)
    return start


def redirect(server, target, body=None, **headers):
    return request(server.platform, "POST", PREDICT, body, {"X-Vertex-Ai-Triton-Redirect": target, **headers})


def test_the_variables_are_enough(vertex):
    server = vertex()
    assert (server.http_address, server.grpc_address) == (None, None)
    assert request(server.platform, "GET", HEALTH).status == 200
    assert request(server.platform, "POST", PREDICT, REQUEST).data("Y") == [2, 4]
    body, size = platform_models.binary_request()
    reply = request(server.platform, "POST", PREDICT, body, {"Content-Type": f"{BINARY};json-header-size={size}"})
    assert platform_models.binary_output(reply.body, reply.headers["Content-Type"], BINARY) == [2, 4]
    for method, path in (("GET", PREDICT), ("POST", "/v2/models/double/infer")):
        assert request(server.platform, method, path).status == 400


def test_the_redirect_header(vertex, tmp_path):
    platform_models.multiplier(tmp_path, "triple", 3)
    server = vertex("--model-control-mode=explicit", "--load-model=*", "--allow-client-shm=true")
    reply = request(server.platform, "POST", PREDICT, REQUEST)
    assert (reply.status, "--vertex-ai-default-model" in reply.error) == (400, True)
    assert redirect(server, "v2/models/triple/versions/1/infer", REQUEST).data("Y") == [3, 6]
    body, size = platform_models.binary_request()
    reply = redirect(server, "v2/models/double/infer", body, **{"Content-Type": f"{BINARY};json-header-size={size}"})
    assert platform_models.binary_output(reply.body, reply.headers["Content-Type"], BINARY) == [2, 4]
    assert redirect(server, "v2/models/triple").json()["name"] == "triple"
    assert redirect(server, "v2/models/triple/config", {}).json()["backend"] == "onnxruntime"
    assert len(redirect(server, "v2/models/stats").json()["model_stats"]) == 2
    assert [row["name"] for row in redirect(server, "v2/repository/index").json()] == ["double", "triple"]
    assert b"nv_inference_count{" in redirect(server, "metrics").body
    assert len(redirect(server, "v2/explain").json()["models"]) == 2
    assert len(redirect(server, "v2/models/triple/explain").json()["models"]) == 1
    statuses = {
        200: "v2 v2/health/live v2/health/ready v2/models/double/ready v2/systemsharedmemory/status",
        403: "v2/repository/models/double/unload v2/repository/models/a/load v2/systemsharedmemory/region/a/register",
        400: "v2/logging v2/trace/setting v2/models/double/trace/setting v1/models nothing",
        404: "v2/models/absent",
    }
    for status, targets in statuses.items():
        assert {each: redirect(server, each).status for each in targets.split()} == dict.fromkeys(
            targets.split(), status
        )


def test_access_rules_hold(vertex, tmp_path):
    platform_models.multiplier(tmp_path, "triple", 3)
    server = vertex("--vertex-ai-default-model=triple", "--http-restricted-api=inference,statistics,metadata:team=ml")
    assert request(server.platform, "POST", PREDICT, REQUEST).status == 403
    assert request(server.platform, "POST", PREDICT, REQUEST, {"team": "ml"}).data("Y") == [3, 6]
    for target in ("v2/models/double/infer", "v2/models/double", "v2/models/stats", "v2/explain", "metrics"):
        assert [redirect(server, target, REQUEST, team=team).status for team in ("other", "ml")] == [403, 200]


@pytest.mark.parametrize(
    ("name", "value"), [("AIP_PREDICT_ROUTE", ""), ("AIP_HEALTH_ROUTE", "health"), ("AIP_HTTP_PORT", "eighty")]
)
def test_a_wrong_variable_is_named(vertex, name, value):
    server = vertex(wait=False, **{name: value})
    assert server.process.wait(60) == 2
    assert f"despina: {name}" in server.log
