"""Installs Despina on the oldest and the newest Python, and on its lowest declared dependencies, and serves requests.

Run by `make test-versions`. It needs micromamba, for the Pythons, and redis-server.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import tritonclient.grpc
import tritonclient.http
import uv
import xgboost
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.repositories import onnx_model, python_model, write_model
from tests.support.server import Server, wait_for

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CHECKOUT = Path(__file__).parents[1]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
OLDEST_PYTHON = PROJECT["requires-python"].removeprefix(">=")
# The others bring CUDA, PyTorch, TensorFlow or Ray.
EXTRAS = ["onnx", "forest", "openvino", "analyze", "redis", "otel", "s3", "gcs", "azure"]
STORES = "despina.repository.stores.s3, despina.repository.stores.gcs, despina.repository.stores.azure"
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"DESPINA_COMPILE": "0"}
ROWS = np.float32([[0, 1], [3, 2]])
ECHO_PORTS = """
max_batch_size: 8
input { name: "X" data_type: TYPE_FP32 dims: 2 }
output { name: "X_OUT" data_type: TYPE_FP32 dims: 2 }
"""
SAVE_FOREST = """
import sys, numpy as np, treelite
from sklearn.ensemble import RandomForestRegressor
from despina.forests import save_sklearn

rows = np.random.default_rng(0).random((99, 2), np.float32)
estimator = RandomForestRegressor(3, random_state=0).fit(rows, rows.sum(axis=1))
save_sklearn(estimator, sys.argv[1])
rows[::2, 0] = np.nan
scores = treelite.gtil.predict(treelite.Model.deserialize(sys.argv[1]), rows)
np.testing.assert_allclose(scores.ravel(), estimator.predict(rows), rtol=1e-5)
"""


class Failure(Exception):
    pass


def run(*command):
    """Returns the output of a command that has to succeed."""
    result = subprocess.run(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise Failure(f"{' '.join(map(str, command))}\n{result.stdout}")
    return result.stdout


def conda_python(prefix, spec):
    run("micromamba", "create", "--yes", "--prefix", prefix, "--override-channels", "--channel", "conda-forge", spec)
    return prefix / "bin/python"


def install(venv, python, wheel, *flags):
    """Makes an environment with Despina and wheels of its dependencies, and returns its folder of programs."""
    run(uv.find_uv_bin(), "venv", "--python", python, venv)
    pip_install = uv.find_uv_bin(), "pip", "install", "--python", venv, "--only-binary=:all:"
    # Only what pyproject.toml lists counts as direct, for --resolution: not what the wheel requires.
    run(*pip_install, "--requirements", CHECKOUT / "pyproject.toml", *flags)
    run(*pip_install, wheel)
    return venv / "bin"


def install_on_newest(folder, wheel):
    """Goes back one release of Python at a time, for as long as a dependency has no wheel for it."""
    spec = "python"
    while True:
        python = conda_python(Path(tempfile.mkdtemp(dir=folder), "python"), spec)
        try:
            return install(python.parents[2] / "venv", python, wheel)
        except Failure as failure:
            major, minor, _ = Version(run(python, "--version").split()[1]).release
            if "No solution found" not in str(failure) or f"{major}.{minor}" == OLDEST_PYTHON:
                raise
            print(f"The dependencies do not install on Python {major}.{minor}:\n{failure}", flush=True)
            spec = f"python<{major}.{minor}.0a0"


def install_lowest(venv, python, wheel):
    """Each floor is pinned too, or the resolver could pass over it in silence, and leave it untested."""
    declared = [*PROJECT["dependencies"], *(each for name in EXTRAS for each in PROJECT["optional-dependencies"][name])]
    pins = ["scikit-learn>=1.6"]  # for SAVE_FOREST
    for requirement in map(Requirement, declared):
        (floor,) = (each.version for each in requirement.specifier if each.operator == ">=")
        pins.append(f"{requirement.name}=={floor}.*")
    return install(venv, python, wheel, "--resolution=lowest-direct", *(f"--extra={each}" for each in EXTRAS), *pins)


@contextlib.contextmanager
def serving(programs, repository, *flags):
    command = programs / "despina", "serve", f"--model-repository={repository}"
    server = Server(repository.with_suffix(".log"), *flags, command=command, env=ENVIRONMENT)
    try:
        yield server.wait_until_serving()
    except BaseException:
        print(server.log, file=sys.stderr)
        raise
    finally:
        status = server.stop()
    if status or "Traceback" in server.log:
        raise Failure(f"the server ended with status {status}, and this log:\n{server.log}")


def check_answer(server, model, input_name, output_name, expected):
    """Sends ROWS over HTTP and over gRPC."""
    for protocol in ("http", "grpc"):
        tensor = getattr(tritonclient, protocol).InferInput(input_name, list(ROWS.shape), "FP32")
        answer = server.client(protocol).infer(model, [tensor.set_data_from_numpy(ROWS)]).as_numpy(output_name)
        np.testing.assert_allclose(answer.ravel(), expected.ravel(), rtol=1e-5, err_msg=f"{model} over {protocol}")


def check_base(programs):
    repository = programs.parent / "models"
    python_model(repository, "echo", ECHO_PORTS)
    with serving(programs, repository) as server:
        check_answer(server, "echo", "X", "X_OUT", ROWS)
        assert "echo version 1" in run(programs / "despina", "explain", "--url", server.http_address)


@contextlib.contextmanager
def collector():
    """Yields the flags that send spans to a receiver on loopback, and the bodies that it has got."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"opentelemetry,url=http://127.0.0.1:{server.server_port}/v1/traces"
        settings = "mode=opentelemetry", "level=TIMESTAMPS", "rate=1", "opentelemetry,bsp_schedule_delay=20", url
        try:
            yield [f"--trace-config={each}" for each in settings], bodies
        finally:
            server.shutdown()


@contextlib.contextmanager
def redis_server(folder):
    """Yields the flags that cache responses in a Redis on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = "redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("Ready to accept connections" in line for line in process.stdout), "Redis did not start"
            yield ["--cache-config=redis,host=127.0.0.1", f"--cache-config=redis,port={port}"]
        finally:
            process.terminate()


def check_extras(programs):
    repository = programs.parent / "extras"
    graph = "g (float[B, 2] X) => (float[B, 2] Y) { Y = Neg(X) }"
    onnx_model(repository, "onnx", None, graph)
    onnx_model(repository, "openvino", 'backend: "openvino" default_model_filename: "model.onnx"', graph)
    python_model(repository, "cached", ECHO_PORTS + "response_cache { enable: true }")
    booster = xgboost.train({"min_child_weight": 0}, xgboost.DMatrix(ROWS, label=[1, 5]), 3)
    for kind in ("json", "ubj"):
        config = f'backend: "fil" parameters {{ key: "model_type" value {{ string_value: "xgboost_{kind}" }} }}'
        write_model(repository, kind, f"{config} max_batch_size: 8", {f"xgboost.{kind}": booster.save_raw(kind)})

    with (
        collector() as (tracing, exports),
        redis_server(programs.parent) as caching,
        serving(programs, repository, *tracing, *caching) as server,
    ):
        for model in ("onnx", "openvino"):
            check_answer(server, model, "X", "Y", -ROWS)
        for model in ("json", "ubj"):
            check_answer(server, model, "input__0", "output__0", booster.inplace_predict(ROWS))

        def is_cached():
            check_answer(server, "cached", "X", "X_OUT", ROWS)
            return server.statistics("cached")["inference_stats"]["cache_hit"]["count"]

        wait_for(is_cached, "a hit in Redis")
        wait_for(lambda: any(b"InferRequest" in body for body in exports), "a span")

    run(programs / "python", "-c", f"import {STORES}")
    run(programs / "python", "-c", SAVE_FOREST, programs.parent / "checkpoint.tl")
    output = programs.parent / "analysis"
    limits = "--max-trials=1", "--max-concurrency=1", "--window=0.2"
    run(programs / "despina", "analyze", programs.parent / "models", "echo", "--output", output, *limits)
    assert "<svg" in (output / "report.html").read_text()


def main():
    for program in ("micromamba", "redis-server"):
        if not shutil.which(program):
            raise Failure(f"{program} is not on PATH")
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        folder = Path(name)
        run(uv.find_uv_bin(), "build", "--wheel", "--python", sys.executable, "--out-dir", folder, CHECKOUT)
        (wheel,) = folder.glob("*.whl")
        python = conda_python(folder / "python", f"python={OLDEST_PYTHON}")
        lowest = pool.submit(install_lowest, folder / "lowest", python, wheel)
        oldest = pool.submit(install, folder / "oldest", python, wheel)
        newest = pool.submit(install_on_newest, folder, wheel)
        for installing in (oldest, newest):
            check_base(programs := installing.result())
            print(f"{run(programs / 'python', '--version').strip()} serves", flush=True)
        check_base(lowest.result())
        check_extras(lowest.result())
        print(f"The lowest declared versions serve, with the extras {', '.join(EXTRAS)}")


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"FAILED: {failure}")
