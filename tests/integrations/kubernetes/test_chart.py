"""The Helm chart: what it renders, and a real server that is started from it."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import despina
from tests.support.gated import Gated
from tests.support.installing import CHECKOUT, require, run
from tests.support.server import request, wait_for

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="helm is not on PATH")

CHART = CHECKOUT / "deploy/helm/despina"
MANUAL = (CHECKOUT / "docs/how-to/kubernetes.md").read_text()
DOCUMENTED_VALUES, ADAPTER_VALUES, *_ = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL))

STORE = {"repository": {"url": "s3://bucket/models"}}
VOLUME = {"repository": {"volume": {"persistentVolumeClaim": {"claimName": "shared"}}, "subPath": "repository"}}
SCALED = {"autoscaling": {"enabled": True}, "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}}}
PLACED = {
    "serviceAccountName": "reader",
    "runtimeClassName": "nvidia",
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone"}]}},
    "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}],
}
VALUE_SETS = {
    "store": STORE,
    "volume": VOLUME,
    "documented": DOCUMENTED_VALUES,
    "hub": {"extraArgs": ["--hub=org/model"]},
    "llm": {"extraArgs": ["--llm", "org/model"], "gpus": 1, "resources": None, "strategy": {"type": "Recreate"}},
    "everything": {
        **VOLUME,
        **SCALED,
        **PLACED,
        "apiKey": {"secretName": "key"},
        "credentials": {"envSecretName": "cloud", "googleSecretName": "google"},
        "tls": {"secretName": "tls"},
        "env": [{"name": "A", "value": "b"}],
        "service": {"type": "LoadBalancer", "httpPort": 443, "annotations": {"a": "b"}},
        "podDisruptionBudget": {"maxUnavailable": "25%"},
        "podLabels": {"team": "search", "app.kubernetes.io/name": "other"},
        "podAnnotations": {"a": "b"},
        "temporaryVolume": {"emptyDir": {"sizeLimit": "20Gi"}},
        "extraVolumes": [{"name": "more", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "more", "mountPath": "/more"}],
    },
}


def helm(*arguments, values):
    command = ["helm", *arguments, CHART, "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values, release="test"):
    """The objects by kind. The Service with the metrics port is under "Metrics"."""
    result = helm("template", release, values=values)
    assert result.returncode == 0, result.stderr
    objects = yaml.safe_load_all(result.stdout)
    return {"Metrics" if each["metadata"]["name"].endswith("-metrics") else each["kind"]: each for each in objects}


def pod_spec(values):
    return render(values)["Deployment"]["spec"]["template"]["spec"]


def selects(selector, labelled):
    return selector.items() <= labelled["metadata"]["labels"].items()


@pytest.fixture
def model(tmp_path):
    return Gated(tmp_path / "shared/repository", "gated")


@pytest.fixture
def install(start_pod, model, tmp_path):
    """`install(values, **secrets)` runs the chart's pod, with `model` on its volume."""

    def start(values, **secrets):
        volumes = {name: tmp_path / name for name in ("shared", "certificate", "google")}
        model.server = start_pod(pod_spec(VOLUME | values), volumes, secrets)
        return model.server

    return start


@pytest.mark.parametrize("values", VALUE_SETS.values(), ids=VALUE_SETS)
def test_chart_lints_and_its_objects_find_each_other(values):
    lint = helm("lint", "--strict", values=values)
    objects = render(values)

    assert lint.returncode == 0, lint.stdout + lint.stderr
    pod = objects["Deployment"]["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    for kind in ("Deployment", "PodDisruptionBudget"):
        assert selects(objects[kind]["spec"]["selector"]["matchLabels"], pod)
    ports = []
    for kind in ("Service", "Metrics"):
        assert selects(objects[kind]["spec"]["selector"], pod)
        ports += [port["targetPort"] for port in objects[kind]["spec"]["ports"]]
    assert ports == [port["name"] for port in container["ports"]]
    assert [each["name"] for each in container["volumeMounts"]] == [each["name"] for each in pod["spec"]["volumes"]]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "there are no models"),
        ({"repository": STORE["repository"] | VOLUME["repository"]}, "not both"),
        ({"repository": {"url": "/models"}}, "repository.url"),
        ({"repository": {"url": "gs://bucket", "subPath": "a"}}, "subPath is a folder of repository.volume"),
        (STORE | {"replicaCount": 2}, "replicaCount"),
        (STORE | {"gpus": 0.5}, "gpus"),
        (STORE | {"drain": {"exitTimeoutSeconds": -1}}, "drain.exitTimeoutSeconds"),
        (STORE | {"autoscaling": {"enabled": True, "minReplicas": 9}}, "minReplicas is above"),
        (STORE | {"extraArgs": ["--exit-timeout-secs=90"]}, "set drain.exitTimeoutSeconds"),
        (STORE | {"extraArgs": ["--api-key", "secret"]}, "set apiKey.secretName"),
    ],
)
def test_wrong_values_are_refused_by_name(values, message):
    result = helm("template", "test", values=values)

    assert result.returncode != 0
    assert re.search(message, result.stderr), result.stderr


def test_pod_is_restricted_and_runs_this_version_as_the_images_user():
    spec = pod_spec(STORE)

    (container,) = spec["containers"]
    assert container["image"] == f"despina:{despina.__version__}"
    assert "--model-repository=s3://bucket/models" in container["args"]
    assert f"ARG USER_ID={spec['securityContext']['runAsUser']}\n" in (CHECKOUT / "Dockerfile").read_text()
    assert spec["securityContext"]["runAsNonRoot"]
    assert spec["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
    assert container["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    assert container["volumeMounts"] == [{"name": "tmp", "mountPath": "/tmp"}]


def test_gpus_and_placement_reach_the_pod():
    spec = pod_spec(STORE | PLACED | {"gpus": 2})

    assert spec["containers"][0]["resources"]["limits"] == {"memory": "2Gi", "nvidia.com/gpu": 2}
    assert {field: spec[field] for field in PLACED} == PLACED


def test_longest_release_name_gives_valid_and_distinct_service_names():
    objects = render(STORE, release="a" * 53)

    names = {objects[kind]["metadata"]["name"] for kind in ("Service", "Metrics")}
    assert len(names) == 2
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{,61}[a-z0-9]", name) for name in names)


def test_loading_pod_is_live_but_not_ready_and_probes_need_no_key(install, model):
    (model.folder / "stuck").touch()

    pod = install({"apiKey": {"secretName": "key"}}, key={"api-key": "sesame\n"})

    assert [pod.passes(probe) for probe in ("startup", "liveness", "readiness")] == [True, True, False]
    (model.folder / "stuck").unlink()
    wait_for(lambda: pod.passes("readiness"))
    assert pod.get("/v2").status == 401
    assert request(pod.address("http"), "GET", "/v2", headers={"Authorization": "Bearer sesame"}).status == 200
    assert pod.address("grpc") == pod.grpc_address


def test_probes_pass_with_tls_and_restricted_health_and_credentials_arrive(install, tmp_path):
    require("openssl")
    for name in ("certificate", "google"):
        (tmp_path / name).mkdir()
    (tmp_path / "google/key.json").write_text("the key")
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=despina"
    run(*shlex.split(make), "-keyout", "tls.key", "-out", "tls.crt", cwd=tmp_path / "certificate")
    values = {
        "tls": {"secretName": "certificate"},
        "extraArgs": ["--http-restricted-api=health:probe=yes"],
        "probes": {"httpHeaders": [{"name": "probe", "value": "yes"}]},
        "credentials": {"envSecretName": "cloud", "googleSecretName": "google"},
    }

    pod = install(values, cloud={"AWS_ACCESS_KEY_ID": "id"})

    wait_for(lambda: all(map(pod.passes, ("startup", "liveness", "readiness"))))
    environment = psutil.Process(pod.process.pid).environ()
    assert environment["AWS_ACCESS_KEY_ID"] == "id"
    assert Path(environment["GOOGLE_APPLICATION_CREDENTIALS"]).read_text() == "the key"


def test_draining_pod_is_live_but_not_ready_and_finishes_its_request(install, model):
    pod = install({}).wait_until_serving()
    reply = model.run("hold")

    pod.process.terminate()

    wait_for(lambda: not pod.passes("readiness"))
    assert pod.passes("liveness")
    model.release("hold")
    assert reply.result().status == 200
    assert pod.process.wait(30) == 0


def test_pod_with_a_hung_request_is_gone_within_its_grace_period(install, model):
    values = {"drain": {"preStopSeconds": 7, "exitTimeoutSeconds": 1}}
    pod = install(values).wait_until_serving()
    reply = model.run("hang")
    program, seconds = pod.container["lifecycle"]["preStop"]["exec"]["command"]

    pod.process.terminate()

    assert (program, seconds) == ("sleep", "7")
    assert pod.process.wait(pod_spec(VOLUME | values)["terminationGracePeriodSeconds"] - int(seconds)) == 0
    assert "--exit-timeout-secs=1" in pod.log
    assert reply.result().status != 200


def test_monitor_scrapes_the_queue_that_the_autoscaler_follows(install, model):
    objects = render(VOLUME | SCALED)
    monitor, autoscaler = objects["ServiceMonitor"]["spec"], objects["HorizontalPodAutoscaler"]["spec"]
    (endpoint,) = monitor["endpoints"]
    (port,) = (port for port in objects["Metrics"]["spec"]["ports"] if port["name"] == endpoint["port"])
    name = autoscaler["metrics"][0]["pods"]["metric"]["name"]
    pod = install(SCALED).wait_until_serving()
    replies = [model.run("hold"), model.enqueue("a"), model.enqueue("b")]

    scrape = request(pod.address(port["targetPort"]), "GET", endpoint["path"]).body.decode()

    model.release("hold")
    assert [reply.result().status for reply in replies] == [200] * 3
    (family,) = (family for family in text_string_to_metric_families(scrape) if family.name == name)
    assert family.type == "gauge"
    assert [(sample.labels, sample.value) for sample in family.samples] == [({"model": "gated", "version": "1"}, 2)]
    assert ADAPTER_VALUES["rules"]["custom"][0]["seriesQuery"].startswith(name + "{")
    assert selects(monitor["selector"]["matchLabels"], objects["Metrics"])
    assert not selects(monitor["selector"]["matchLabels"], objects["Service"])
    assert autoscaler["scaleTargetRef"]["name"] == objects["Deployment"]["metadata"]["name"]
    assert "replicas" not in objects["Deployment"]["spec"]
