"""Compiles the library that provides the Backend API. The wheel's build runs this file, so it imports no Despina."""

import hashlib
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

# Long, so that it can be overwritten with whatever name a backend knows Triton's core library by.
PLACEHOLDER_NAME = f"libtritonserver-{'x' * 100}.so"
INSTALLED = Path(__file__).with_name(f"libtritonserver{sysconfig.get_config_var('EXT_SUFFIX')}")

_SOURCES = Path(__file__).parents[3] / "sdk" / "c"
_ONLY_FOR_EMBEDDING = ("interpreter.c", "options.c")
_FLAGS = ("-std=gnu11", "-O2", "-DNDEBUG", "-Wall", "-Wextra", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread")


def find_or_build() -> Path:
    """Returns the installed library, or else one in the user's cache. Raises OSError or CalledProcessError."""
    if INSTALLED.is_file():
        return INSTALLED
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *shlex.split(os.environ.get("CFLAGS", ""))]
    sources = (file.read_bytes() for file in sorted(_SOURCES.rglob("*.[ch]")))
    digest = hashlib.sha256(repr([sys.version, INSTALLED.name, compiler, _FLAGS, *sources]).encode()).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "despina")
    library = cache / f"libtritonserver-{digest[:32]}.so"
    if not library.is_file():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:  # several workers may be building it
            build(compiler, Path(scratch, library.name))
            os.replace(Path(scratch, library.name), library)
    return library


def build(compiler: list[str], library: Path) -> None:
    """Compiles the library for the Python that runs this. Its warnings and errors go to the standard error stream."""
    sources = [file for file in sorted(_SOURCES.rglob("*.c")) if file.name not in _ONLY_FOR_EMBEDDING]
    headers = (f"-I{folder}" for folder in (_SOURCES / "include", *map(sysconfig.get_path, ("include", "platinclude"))))
    linking = (f"-Wl,-soname,{PLACEHOLDER_NAME}", "-o", str(library))
    subprocess.run([compiler[0], *_FLAGS, *compiler[1:], *headers, *map(str, sources), *linking], check=True)
