"""Where a compiled backend is found, how it fails to load, and what its crash costs."""

import json
import re
import shutil
import subprocess
import sys

import psutil
import pytest

from despina.runtime.backends.compiled.build import find_or_build
from tests.integrations.compiled_backends.models import CONFIGS, HEADERS, compile_backend, probe_models
from tests.support.installing import run
from tests.support.repositories import python_model, write_model
from tests.support.server import wait_for

HEADER = '#include "triton/core/tritonbackend.h"\n'
EXECUTE = """TRITONSERVER_Error* TRITONBACKEND_ModelInstanceExecute(
    TRITONBACKEND_ModelInstance*, TRITONBACKEND_Request**, uint32_t)"""
# It fails each request with the place that it was put in.
PLACE = EXECUTE + ' { return TRITONSERVER_ErrorNew(TRITONSERVER_ERROR_INTERNAL, "from %s"); }'
BROKEN = {
    "no_execute": ("", "does not export TRITONBACKEND_ModelInstanceExecute"),
    "missing_symbol": (
        'extern "C" TRITONSERVER_Error* TRITONBACKEND_Later();' + EXECUTE + " { return TRITONBACKEND_Later(); }",
        "needs TRITONBACKEND_Later, which is not in Despina's Backend API 1.19",
    ),
    "newer": (
        PLACE
        + """TRITONSERVER_Error* TRITONBACKEND_Initialize(TRITONBACKEND_Backend*) {
          uint32_t major, minor;
          TRITONBACKEND_ApiVersion(&major, &minor);
          return minor >= 99 ? nullptr : TRITONSERVER_ErrorNew(TRITONSERVER_ERROR_UNSUPPORTED, "old API version"); }""",
        "TRITONBACKEND_Initialize of libtriton_newer.so failed: old API version (Despina has Backend API 1.19)",
    ),
}
X = ("X", "INT32", [1], [99])


def build(folder, backend, code, *flags):
    folder.mkdir(parents=True, exist_ok=True)
    (source := folder / ".source.cc").write_text(HEADER + code)
    return compile_backend(source, folder / f"libtriton_{backend}.so", *flags)


def test_the_version_wins_over_the_model_and_that_over_the_backend_directory(serve, tmp_path):
    models, directory = tmp_path / "models", tmp_path / "backends"
    for version in 1, 2:
        write_model(models, "own", 'backend: "place" version_policy { all {} }\n' + CONFIGS["late"], {}, version)
    write_model(models, "shared", 'backend: "place"\n' + CONFIGS["late"], {})
    for name, runtime in ("built_in", ""), ("named", 'runtime: "libtriton_python.so"\n'):
        python_model(models, name, runtime + CONFIGS["late"])
    for folder in models / "own/2", models / "own", directory / "place", directory / "python":
        build(folder, "python" if folder.name == "python" else "place", PLACE % folder.name)
    server = serve(models, f"--backend-directory={directory}", "--isolation=thread")
    places = {"own/versions/2": "2", "own/versions/1": "own", "shared": "place", "named": "python"}
    assert {model: server.infer(model, X).error.removeprefix("from ") for model in places} == places
    assert server.infer("built_in", X).status == 200
    assert server.get("/v2/models/shared/config").json()["runtime"] == "libtriton_place.so"


def test_the_suffix_of_a_models_name_chooses_the_library(serve, tmp_path):
    build(write_model(tmp_path / "models", "net.own", CONFIGS["late"], {}), "own", PLACE % "the model")
    write_model(tmp_path / "models", "net.shared", CONFIGS["late"], {})
    build(tmp_path / "backends/shared", "shared", PLACE % "the directory")
    server = serve(tmp_path / "models", f"--backend-directory={tmp_path / 'backends'}")
    assert [server.infer(model, X).error for model in ("net.own", "net.shared")] == [
        "from the model",
        "from the directory",
    ]


def test_a_backend_that_links_to_a_core_library_gets_ours(serve, tmp_path):
    folder = write_model(tmp_path / "models", "linked", 'backend: "linked"\n' + CONFIGS["late"], {})
    flags = ["-Wl,--no-as-needed"]
    for name in "libtritonserver.so", "libtritonserver-0123abcd.so.2":
        flags.append(build(tmp_path / name, "core", "", f"-Wl,-soname,{name}"))
    build(folder, "linked", PLACE % "ours", *flags)
    assert serve(tmp_path / "models").infer("linked", X).error == "from ours"


def test_a_library_that_cannot_serve_fails_only_its_model(serve, tmp_path, backends):
    expected = {name: words for name, (_, words) in BROKEN.items()}
    for name, (code, _) in BROKEN.items():
        build(write_model(tmp_path, name, f'backend: "{name}"\n' + CONFIGS["late"], {}), name, code)
    whole = (backends / "probe/libtriton_probe.so").read_bytes()
    for name, content, words in ("cut", whole[:20_000], "is not a whole library"), ("text", b"x" * 99, "does not load"):
        write_model(tmp_path, name, f'backend: "{name}"\n' + CONFIGS["late"], {f"libtriton_{name}.so": content})
        expected[name] = words
    write_model(
        tmp_path, "grouped", 'backend: "probe" parameters { key: "worker_group" value { string_value: "g" } }', {}
    )
    expected |= {
        "refuses": "ModelInitialize of libtriton_probe.so failed: not this model",
        "grouped": "remove worker_group",
    }
    server = serve(
        probe_models(tmp_path, "refuses", "late"), f"--backend-directory={backends}", "--exit-on-error=false"
    )
    reasons = {row["name"]: row.get("reason", "") for row in server.post("/v2/repository/index").json()}
    assert {name: words if words in reasons[name] else reasons[name] for name, words in expected.items()} == expected
    assert server.infer("late", X).data("Y") == [100]


def test_a_crash_costs_one_worker(serve, tmp_path, backends):
    server = serve(probe_models(tmp_path, "misbehave", "late"), f"--backend-directory={backends}", "--isolation=thread")
    before = set(server.workers())
    assert "SIGABRT" in server.infer("misbehave", ("X", "INT32", [1], [2])).error
    assert server.infer("late", X).data("Y") == [100]
    wait_for(lambda: server.infer("misbehave", X).status == 200, "the new worker")
    assert len(before - set(server.workers())) == 1


def test_the_life_cycle_runs_in_order_and_the_verbose_log_can_be_turned_on(serve, tmp_path, backends):
    server = serve(probe_models(tmp_path, "measure", instances=2), f"--backend-directory={backends}")
    server.infer("measure", X)
    server.post("/v2/logging", {"log_verbose_level": 1})
    server.infer("measure", X)
    assert server.stop() == 0
    starts, ends = ["backend starts", "model starts", *["instance starts"] * 2], ["model ends", "backend ends"]
    assert re.findall("probe: (.*)", server.log) == [*starts, "for the verbose log", *["instance ends"] * 2, *ends]


def test_a_failed_load_finalizes_what_it_began(serve, tmp_path, backends):
    write_model(tmp_path, "no_instance", 'backend: "probe"\n' + CONFIGS["late"], {})
    write_model(tmp_path, "no_type", 'backend: "probe" input { name: "X" dims: [1] }', {})  # a fault once it is open
    server = serve(probe_models(tmp_path, "refuses"), f"--backend-directory={backends}", "--exit-on-error=false")
    starts, ends = ["backend starts", "model starts"], ["model ends", "backend ends"]
    expected = {
        "refuses": ["backend starts", "backend ends"],
        "no_type": [*starts, *ends],
        "no_instance": [*starts, "instance starts", "instance ends", *ends],
    }
    assert {name: re.findall(rf"\[{name}:1] probe: (.*)", server.log) for name in expected} == expected
    assert "ModelInstanceInitialize of libtriton_probe.so failed: not this instance" in server.log


def test_a_library_beside_its_model_is_told_the_backend_directory(serve, tmp_path, backends):
    shutil.copy(backends / "probe/libtriton_probe.so", probe_models(tmp_path, "view") / "view")
    view = json.loads(serve(tmp_path, f"--backend-directory={backends}").infer("view", X).data("TEXT")[0])
    assert view["artifacts"] == str(tmp_path / "view")
    assert view["settings"]["cmdline"]["backend-directory"] == str(backends)


def test_requests_leave_no_memory_behind(serve, tmp_path, backends):
    server = serve(probe_models(tmp_path, "echo"), f"--backend-directory={backends}")
    (worker,) = server.workers()

    def memory_after(count):
        for size in [2000, 10_000] * count:
            assert (
                server.infer("echo", ("X", "INT32", [1, size], [1] * size), parameters={"p": "x" * 4000}).status == 200
            )
        return psutil.Process(worker.pid).memory_info().rss

    before = memory_after(20)
    assert memory_after(300) - before < 1_500_000  # the parameters alone are 2.4 MB


@pytest.mark.parametrize(("flags", "is_run"), [((), False), (("--import-python",), True)])
def test_check_runs_the_library_only_when_asked(tmp_path, backends, flags, is_run):
    shutil.copy(backends / "probe/libtriton_probe.so", probe_models(tmp_path, "refuses") / "refuses")
    result = subprocess.run(
        [sys.executable, "-m", "despina", "check", tmp_path, *flags], capture_output=True, text=True
    )
    assert (result.returncode, "not this model" in result.stdout) == (is_run, is_run), result.stdout + result.stderr


def test_the_library_has_every_function_of_the_header():
    exported = set(re.findall(r" T (\w+)", run("nm", "--dynamic", "--defined-only", find_or_build())))
    header = (HEADERS / "triton/core/tritonbackend.h").read_text()
    of_backends = header[header.index("---- What a backend defines") : header.index("---- Backends")]
    declared = set(re.findall(r"\b(TRITON\w+)\(", header.replace(of_backends, "")))
    assert len(declared) > 130 and declared - exported == set()
