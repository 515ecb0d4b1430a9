"""What the documented combinations of extras resolve to on Linux, by the metadata of today's wheels.

Nothing is installed, and of a wheel only a few pieces are fetched. Without a package index, those tests skip.
"""

import functools
import http.server
import io
import re
import shlex
import subprocess
import sys
import threading
import urllib.request
import zipfile

import pytest
import uv

from tests.support.installing import CHECKOUT, run, user_environment

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

pytestmark = pytest.mark.timeout(600)

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
PYTHONS = ["3.10", "3.12"]
# The arguments of each `pip install` in the manual's section on extras.
SECTION = (CHECKOUT / "docs/how-to/installing.md").read_text().partition("\n## Extras\n")[2].partition("\n## ")[0]
FOR_A_CPU, FOR_A_GPU, WITH_MORE, FOR_CUDA_12 = (
    tuple(shlex.split(line, comments=True)) for line in re.findall(r"^pip install (.*)", SECTION, re.MULTILINE)
)
NEW_TORCH = FOR_A_GPU[1:]
ALL_FOR_A_GPU = (f".[{','.join(name for name in EXTRAS if name != 'onnx')}]", *NEW_TORCH)
ALL_FOR_A_CPU = (f".[{','.join(name for name in EXTRAS if name not in ('onnx-gpu', 'tensorrt'))}]",)
# Their source packages download gigabytes as they are built, and they depend on nothing.
UNBUILT = ["tensorrt-cu12-libs", "tensorrt-cu13-libs"]
DRIVER = "libcuda.so.1"


class RemoteFile(io.RawIOBase):
    def __init__(self, url):
        self._url, self._position = url, 0
        with self._fetch(0, 0) as response:
            self._size = int(response.headers["Content-Range"].rpartition("/")[2])

    def _fetch(self, first, last):
        request = urllib.request.Request(self._url, headers={"Range": f"bytes={first}-{last}"})
        try:
            response = urllib.request.urlopen(request, timeout=120)
        except OSError as error:
            pytest.skip(f"the package index does not answer: {error}")
        if response.status != 206:
            response.close()
            pytest.skip("the package index serves no ranges")
        return response

    def readable(self):
        return True

    def seekable(self):
        return True

    def seek(self, offset, whence=0):
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def readinto(self, buffer):
        if self._position >= self._size:
            return 0
        with self._fetch(self._position, self._position + len(buffer) - 1) as response:
            data = response.read()
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


@functools.cache
def open_wheel(url):
    return zipfile.ZipFile(io.BufferedReader(RemoteFile(url), 1 << 18))


def wheel_of(package):
    return open_wheel(next(each["url"] for each in package["wheels"] if re.search("linux.*x86_64", each["url"])))


def nvidia_libraries_linked(package, ending):
    """Returns the NVIDIA libraries that are named in a library's table of strings, near its start."""
    wheel = wheel_of(package)
    (name,) = (name for name in wheel.namelist() if name.endswith(ending))
    with wheel.open(name) as file:
        return set(re.findall(r"\0(lib(?:cu|nv)\w+\.so\.\d+)(?=\0)", file.read(2 << 20).decode("latin-1"))) - {DRIVER}


def skip_without_index(folder, *flags):
    """Asks for a small package that depends on nothing, so that a conflict among ours is never a skip."""
    command = uv.find_uv_bin(), "pip", "compile", "-", "--no-cache", f"--python={sys.executable}", *flags
    environment = user_environment() | {"UV_HTTP_RETRIES": "0", "UV_HTTP_TIMEOUT": "20"}
    result = subprocess.run(command, input="iniconfig", cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode:
        pytest.skip(f"the package index does not answer: {result.stderr}")


@pytest.fixture(scope="module")
def resolve(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resolve")
    (folder / "uv.toml").write_text("".join(f'[[dependency-metadata]]\nname = "{name}"\n' for name in UNBUILT))
    skip_without_index(folder)

    @functools.cache
    def packages(arguments, python):
        project, *named = arguments
        names = re.findall(r"[\w-]+", project)
        if python == "3.10":  # transformers, PyAV and Ray need a later one
            kept = (name for name in names if name not in ("audio", "quantized", "ray"))
            names = ["pytorch" if name == "llm" else name for name in kept]
            named = [each for each in named if each not in NEW_TORCH]  # as the manual says
        wanted = [*PROJECT["dependencies"], *named, *(each for name in names for each in EXTRAS[name])]
        target = f"--python-version={python}", "--python-platform=x86_64-manylinux_2_36", f"--python={sys.executable}"
        command = uv.find_uv_bin(), "pip", "compile", "-", "--format=pylock.toml", *target
        lock = tomllib.loads(run(*command, input="\n".join(wanted), cwd=folder))
        return {each["name"]: each for each in lock["packages"]}

    return packages


def cuda_versions(packages):
    in_names = {match[1] for name in packages if (match := re.search(r"-cu(\d\d)\b", name))}
    of_cuda = ("cuda-toolkit", "nvidia-cuda-runtime", "nvidia-cublas")
    return in_names | {packages[name]["version"].partition(".")[0] for name in of_cuda if name in packages}


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize(
    ("arguments", "build"),
    [
        pytest.param(FOR_A_CPU, "onnxruntime", id="for a CPU"),
        pytest.param(FOR_A_GPU, "onnxruntime-gpu", id="for a GPU"),
        pytest.param(WITH_MORE, "onnxruntime-gpu", id="with more backends"),
        pytest.param(FOR_CUDA_12, "onnxruntime-gpu", id="for CUDA 12"),
        pytest.param((".[onnx-gpu,forest]",), "onnxruntime-gpu", id="forest"),
        pytest.param((".[tensorrt,llm]", *NEW_TORCH), None, id="tensorrt"),
        pytest.param(ALL_FOR_A_GPU, "onnxruntime-gpu", id="all for a GPU"),
        pytest.param(ALL_FOR_A_CPU, "onnxruntime", id="all for a CPU"),
    ],
)
def test_extras_bring_one_build_of_onnx_runtime_and_one_version_of_cuda(resolve, arguments, build, python):
    packages = resolve(arguments, python)

    assert [name for name in packages if name.startswith("onnxruntime")] == [build] * bool(build)
    assert len(cuda_versions(packages)) == 1


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize(
    ("arguments", "provider"),
    [
        ((".[onnx-gpu]",), "cuda"),
        ((".[onnx-gpu,tensorrt]",), "tensorrt"),
        pytest.param(ALL_FOR_A_GPU, "cuda", id="all"),
    ],
)
def test_extras_bring_every_library_that_a_provider_links(resolve, arguments, provider, python):
    packages = resolve(arguments, python)
    needed = nvidia_libraries_linked(packages["onnxruntime-gpu"], f"providers_{provider}.so")
    brought = set()
    for name, package in packages.items():
        if name.startswith("nvidia-cu"):
            brought |= {file.rpartition("/")[2] for file in wheel_of(package).namelist()}
        elif re.fullmatch(r"tensorrt-cu\d+-bindings", name):  # the wheel of its libraries is on NVIDIA's own index
            brought |= nvidia_libraries_linked(package, "/tensorrt.so")

    assert any(name.startswith("libcudart") for name in needed)
    assert needed | {"libcudnn.so.9"} <= brought  # newer builds load cuDNN only when an operator needs it


@pytest.mark.parametrize("python", PYTHONS)
def test_extras_for_a_cpu_keep_an_older_pytorch(resolve, python):
    assert resolve((*FOR_A_CPU, "torch==2.6.0"), python)["torch"]["version"] == "2.6.0"


@pytest.mark.parametrize(("status", "reason"), [(200, "serves no ranges"), (503, "does not answer")])
def test_an_index_that_cannot_be_used_is_a_skip(tmp_path, status, reason):
    class Index(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Index) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            with pytest.raises(pytest.skip.Exception, match=reason):
                RemoteFile(url)
            with pytest.raises(pytest.skip.Exception, match=f"(?s)does not answer.*{url}"):
                skip_without_index(tmp_path, f"--default-index={url}")
        finally:
            server.shutdown()
