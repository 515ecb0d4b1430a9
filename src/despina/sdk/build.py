"""Builds libdespina for the Python that runs this, and the Java binding over it. It has not run on macOS."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import despina

_SOURCES = Path(__file__).parent
_LIBRARY = "libdespina.dylib" if sys.platform == "darwin" else "libdespina.so"
# nodelete, since the library's threads may still be running when a program unloads it.
_LINUX_OPTIONS = ("-soname", _LIBRARY, "-z", "nodelete")
_JNA_PLACES = (Path("/usr/share/java/jna.jar"), Path("/usr/lib/java/jna.jar"))
_JAVA_RELEASE = "17"


class BuildError(Exception):
    """A failed build. The message names the cause and the fix."""


def write_headers(folder: Path) -> list[Path]:
    """Copies the headers into `folder`, and returns the one for embedding and the one for compiled backends."""
    shutil.copytree(_SOURCES / "c" / "include", folder / "include", copy_function=shutil.copyfile, dirs_exist_ok=True)
    return [folder / "include" / "despina.h", folder / "include" / "triton" / "core" / "tritonbackend.h"]


def build_library(folder: Path) -> list[Path]:
    """Compiles libdespina into the absolute `folder`, and returns the library and the pkg-config file.

    It honours CC, CFLAGS and LDFLAGS.
    """
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(compiler[0]):
        raise BuildError(f"there is no C compiler {compiler[0]!r}; install gcc or clang, or set CC")
    headers, libpython = _find_python_headers(), _find_python_library()
    library, description = folder / "lib" / _LIBRARY, folder / "lib" / "pkgconfig" / "despina.pc"
    naming = ("-install_name", library) if sys.platform == "darwin" else _LINUX_OPTIONS
    for_linker = ("-rpath", libpython.parent, *naming)
    description.parent.mkdir(parents=True, exist_ok=True)
    # It is built in a scratch folder and then renamed, since a running program may have the old library mapped.
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        _run(
            *compiler,
            *("-std=gnu11", "-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"),
            *(f"-I{each}" for each in (_SOURCES / "c" / "include", *headers)),
            f"-DDESPINA_PYTHON={json.dumps(sys.executable, ensure_ascii=False)}",
            *shlex.split(os.environ.get("CFLAGS", "")),
            *sorted((_SOURCES / "c").glob("*.c")),
            *("-o", Path(scratch, _LIBRARY), libpython, "-ldl"),
            *(each for word in for_linker for each in ("-Xlinker", word)),  # -Wl would split a path at its commas
            *shlex.split(os.environ.get("LDFLAGS", "")),
        )
        os.replace(Path(scratch, _LIBRARY), library)
    description.write_text(_pkg_config_text(folder), "utf-8", "surrogateescape")
    return [library, description]


def find_jna() -> Path | None:
    return next(filter(Path.is_file, _JNA_PLACES), None)


def build_jar(folder: Path, jna: Path) -> Path:
    """Compiles the Java binding into a jar that records where the library and JNA are, so it needs no other path."""
    javac = shutil.which("javac", path=os.environ.get("JAVA_HOME", "") + "/bin") or shutil.which("javac")
    if not javac:
        raise BuildError(f"there is no javac; install a JDK {_JAVA_RELEASE} or later, or set JAVA_HOME")
    if not jna.is_file():
        raise BuildError(f"{jna} is not a file; give the path of jna.jar, version 5")
    jar = folder / "lib" / "despina.jar"
    with tempfile.TemporaryDirectory(dir=jar.parent) as scratch:
        classes, made = Path(scratch, "classes"), Path(scratch, jar.name)
        sources = sorted((_SOURCES / "java").rglob("*.java"))
        _run(javac, "--release", _JAVA_RELEASE, "-Xlint:all", "-cp", jna, "-d", classes, *sources)
        with zipfile.ZipFile(made, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("META-INF/MANIFEST.MF", _jar_manifest(jna))
            archive.writestr("despina/library-path", str(folder / "lib" / _LIBRARY))
            for root, files in ((classes, sorted(classes.rglob("*.class"))), (_SOURCES / "java", sources)):
                for file in files:
                    archive.writestr(str(file.relative_to(root)), file.read_bytes())
        os.replace(made, jar)
    return jar


def _find_python_headers() -> list[Path]:
    folders = [Path(sysconfig.get_path(name)) for name in ("include", "platinclude")]
    if not (folders[0] / "Python.h").is_file():
        package = f"python{sysconfig.get_python_version()}-dev"
        raise BuildError(f"Python's headers are not in {folders[0]}; install them, as by `apt install {package}`")
    return folders


def _find_python_library() -> Path:
    variable = sysconfig.get_config_var
    name = f"libpython{variable('LDVERSION')}{Path(_LIBRARY).suffix}"
    folders = [Path(each) for each in (variable("LIBDIR"), variable("LIBPL"), f"{sys.base_prefix}/lib") if each]
    if found := next(filter(Path.is_file, (folder / name for folder in folders)), None):
        return found
    fix = f"install libpython{sysconfig.get_python_version()}-dev, or use a Python built with --enable-shared"
    raise BuildError(f"this Python has no shared library: {name} is not in {folders[0]}; {fix}")


def _pkg_config_text(folder: Path) -> str:
    prefix = "".join(f"\\{character}" if character in " \"'#\\" else character for character in str(folder))
    return (
        f"prefix={prefix}\n\n"
        "Name: despina\n"
        "Description: An inference server inside a program, with Triton's C API\n"
        f"Version: {despina.__version__}\n"
        "Cflags: -I${prefix}/include\n"
        "Libs: -L${prefix}/lib -Wl,-rpath,${prefix}/lib -ldespina\n"
    )


def _jar_manifest(jna: Path) -> str:
    line = f"Class-Path: {jna.absolute().as_uri()}"
    folded = "\r\n ".join(line[start : start + 70] for start in range(0, len(line), 70))  # a line has at most 72 bytes
    return f"Manifest-Version: 1.0\r\nAutomatic-Module-Name: despina\r\n{folded}\r\n"


def _run(*command: object) -> None:
    words = [str(word) for word in command]
    result = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if result.returncode:
        raise BuildError(f"this command failed:\n{shlex.join(words)}\n{result.stdout.rstrip()}")
    print(result.stdout, end="", file=sys.stderr)
