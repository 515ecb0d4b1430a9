"""A wheel and a git URL each give a compiled server that works away from the checkout; no compiler, a plain one."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.installing import CHECKOUT, fresh_install, require_clone, run, user_environment
from tests.support.repositories import onnx_model, python_model

pytestmark = pytest.mark.timeout(600)

ECHO_CONFIG = """
input { name: "X" data_type: TYPE_INT32 dims: 2 }
output { name: "X_OUT" data_type: TYPE_INT32 dims: 2 }
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT)
    (wheel,) = folder.iterdir()
    return wheel


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return fresh_install(tmp_path_factory.mktemp("from_wheel"), wheel)


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    require_clone()
    commit = run("git", "rev-parse", "HEAD", cwd=CHECKOUT).strip()
    return fresh_install(tmp_path_factory.mktemp("from_git"), f"git+{CHECKOUT.as_uri()}@{commit}")


@pytest.fixture(scope="module")
def without_compiler(tmp_path_factory):
    return fresh_install(tmp_path_factory.mktemp("without_compiler"), CHECKOUT, CC="no-such-compiler")


def test_wheel_is_compiled_typed_and_whole(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info/" not in name}

    assert f"-cp3{sys.version_info.minor}-" in wheel.name
    # A worker under another Python needs the source of each compiled module.
    libraries = {name.partition(".")[0] for name in files if name.endswith(".so")}
    without_source = {"despina/_request_path__mypyc", "despina/runtime/backends/compiled/libtritonserver"}
    assert {name for name in libraries if f"{name}.py" not in files} == without_source
    assert {name.split("/")[0] for name in files} == {
        "despina",
        "triton_python_backend_utils",
        "c_python_backend_utils",
    }
    assert {"despina/py.typed", "triton_python_backend_utils/py.typed", "despina/schema/descriptors.binpb"} <= files
    page_and_sdk = {".html", ".css", ".js", ".c", ".h", ".java"}
    assert {Path(name).suffix for name in files} == {".py", ".so", ".typed", ".proto", ".binpb", *page_and_sdk}


@pytest.mark.parametrize(
    ("source", "build"), [("from_wheel", "compiled"), ("from_git", "compiled"), ("without_compiler", "interpreted")]
)
def test_install_serves_a_request(request, source, build, serve, tmp_path):
    programs = request.getfixturevalue(source)
    python_model(tmp_path, "echo", ECHO_CONFIG)

    server = serve(tmp_path, command=[programs / "despina", "serve"], cwd=tmp_path, env=user_environment())

    assert server.infer("echo", ("X", "INT32", [2], [4, 2])).data("X_OUT") == [4, 2]
    assert server.client("grpc").is_model_ready("echo")
    assert run(programs / "despina", "--version").endswith(f" ({build})\n")
    assert f" ({build})\n" in server.log
    location = run(programs / "python", "-c", "import despina; print(despina.__file__)", cwd=tmp_path)
    assert Path(location).is_relative_to(programs.parent)


def test_a_compiler_that_fails_gives_an_interpreted_wheel_unless_compiling_is_demanded(tmp_path):
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT]
    broken = user_environment() | {"CC": "false"}

    demanded = subprocess.run(command, capture_output=True, text=True, env=broken | {"DESPINA_COMPILE": "1"})
    run(*command, env=broken)

    assert demanded.returncode and "cannot compile Despina" in demanded.stdout + demanded.stderr
    assert [each.name.endswith("-py3-none-any.whl") for each in tmp_path.iterdir()] == [True]


def test_wheel_serves_the_status_page(from_wheel, serve, tmp_path):
    server = serve(tmp_path, command=[from_wheel / "despina", "serve"], cwd=tmp_path, env=user_environment())

    folder = CHECKOUT / "src/despina/frontends/ui"
    for file in (*folder.glob("*.js"), folder / "page.css"):
        assert server.get(f"/ui/{file.name}").body == file.read_bytes()
    assert b"ui/page.js" in server.get("/ui").body


def test_base_install_has_no_framework(from_wheel):
    installed = run(sys.executable, "-m", "pip", "--python", from_wheel / "python", "list", "--format=freeze")

    names = {line.split("==")[0] for line in installed.splitlines()}
    assert "despina" in names
    assert not names & {"onnxruntime", "onnx", "torch", "grpcio", "mypy", "mypy_extensions", "librt"}


def test_onnx_model_without_the_extra_fails_with_the_command_that_installs_it(from_wheel, serve, tmp_path):
    onnx_model(tmp_path, "negate", None, "g (float[N] X) => (float[N] Y) { Y = Neg(X) }")

    server = serve(tmp_path, command=[from_wheel / "despina", "serve"], wait=False, env=user_environment())

    assert server.process.wait(60) == 1
    assert "pip install 'despina[onnx]'" in server.log
    assert "Traceback" not in server.log
