"""Compiles the request path with mypyc when a wheel is built. The modules are listed in pyproject.toml.

A wheel that cannot be compiled is still built, and runs interpreted. DESPINA_COMPILE=1 makes that an error, and
DESPINA_COMPILE=0 asks for it. An editable install is never compiled.
"""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Another release of mypyc makes other code, so it is taken only once the tests have passed on that code.
_COMPILER = ["mypy==2.5.*", "setuptools>=77"]
# Without the types of other packages, every environment gives the same code.
_MYPY_FLAGS = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
_MOST_COMPILERS = 8  # each takes a few hundred MB, and a container may see far more cores than it has
_C_FLAGS = ["-O2", "-g0", "-DNDEBUG", "-fno-strict-overflow", "-fPIC", "-fvisibility=hidden", "-fno-plt", "-w"]
# Every process maps the library, so its size counts. -Os would save more, and costs a fifth of the speed.
_SIZE_FLAGS = ["-fno-asynchronous-unwind-tables", "-ffunction-sections", "-falign-jumps=1", "-falign-loops=1"]


class CompileHook(BuildHookInterface[Any]):
    _scratch: tempfile.TemporaryDirectory[str] | None = None  # it lasts as long as this does

    def dependencies(self) -> list[str]:
        return [] if _obstacle() else _COMPILER

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        problem = _obstacle() or self._compile()
        if problem and os.environ.get("DESPINA_COMPILE") == "1":
            raise RuntimeError(f"cannot compile Despina: {problem}")
        if problem or not self._scratch:
            self.app.display_warning(f"Despina will run interpreted, which is slower: {problem}")
            return
        folder = Path(self._scratch.name)
        libraries = folder.glob(f"despina/**/*{sysconfig.get_config_var('EXT_SUFFIX')}")
        build_data["force_include"] |= {str(path): path.relative_to(folder).as_posix() for path in libraries}
        build_data.update(pure_python=False, infer_tag=True)

    def _compile(self) -> str:
        """Compiles a copy of the source. Returns what went wrong, if anything did."""
        self._scratch = tempfile.TemporaryDirectory(prefix="despina-build-")
        folder = self._scratch.name
        ignored = shutil.ignore_patterns("__pycache__", "*.so")
        shutil.copytree(Path(self.root, "src"), folder, ignore=ignored, dirs_exist_ok=True)
        paths = [f"despina/{module}.py" for module in self.config["modules"]]
        status = subprocess.run([sys.executable, __file__, *paths], cwd=folder, check=False).returncode
        return "mypyc or the C compiler has failed, with the output above" if status else ""


def _obstacle() -> str:
    """Returns why nothing can be compiled here, if that is known beforehand."""
    if os.environ.get("DESPINA_COMPILE") == "0":
        return "DESPINA_COMPILE is 0"
    if sys.implementation.name != "cpython":
        return "mypyc needs CPython"
    if not _c_compiler():
        return "there is no C compiler; install gcc or clang, or set CC"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Python's C headers are missing; install python3-dev"
    return ""


def _c_compiler() -> list[str]:
    """Returns the command. Python's own record may name a compiler that only its packager had."""
    given = os.environ.get("CC")
    commands = map(shlex.split, [given] if given else [sysconfig.get_config_var("CC") or "cc", "cc", "gcc", "clang"])
    return next((command for command in commands if shutil.which(command[0])), [])


def _build(paths: list[str]) -> None:
    """Builds one library with all the code, and beside each module a small one that loads it from there.

    It also builds the library that provides compiled backends with their API.
    setuptools would compile the files of the large one on a single core.
    """
    from mypyc.build import mypycify

    extensions = mypycify([*_MYPY_FLAGS, *paths], multi_file=True, group_name="despina._request_path")
    compiler = [*_c_compiler(), *_C_FLAGS, *_SIZE_FLAGS, *shlex.split(os.environ.get("CFLAGS", ""))]
    folders = {folder for extension in extensions for folder in extension.include_dirs}
    compiler += [f"-I{folder}" for folder in (sysconfig.get_path("include"), "build/despina", *folders)]
    shared = (
        ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared", "-Wl,--gc-sections"]
    )

    def compile_file(source: str) -> None:
        subprocess.run([*compiler, "-c", source, "-o", f"{source}.o"], check=True)

    def link(extension: Any) -> None:
        library = extension.name.replace(".", "/") + sysconfig.get_config_var("EXT_SUFFIX")
        subprocess.run([*compiler, *shared, *(f"{each}.o" for each in extension.sources), "-o", library], check=True)

    sources = sorted({each for extension in extensions for each in extension.sources}, key=os.path.getsize)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_COMPILERS)) as pool:
        list(pool.map(compile_file, reversed(sources)))
        list(pool.map(link, extensions))
    if sys.platform == "linux":
        backend_api = runpy.run_path(os.path.abspath("despina/runtime/backends/compiled/build.py"))
        backend_api["build"]([*_c_compiler(), *shlex.split(os.environ.get("CFLAGS", ""))], backend_api["INSTALLED"])


if __name__ == "__main__":
    _build(sys.argv[1:])
