"""`despina sdk`: build what C, C++ and Java programs link to."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from despina.flags.parsing import folder
from despina.sdk.build import BuildError, build_jar, build_library, find_jna, write_headers


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="despina sdk",
        description="Builds libdespina, which embeds this installation of Despina behind Triton's C API, and writes "
        "its headers, the header for compiled backends and a pkg-config file. Where there are a JDK and JNA, it "
        "builds the Java binding too.",
        epilog="CC, CFLAGS, LDFLAGS and JAVA_HOME are honoured. Run it again after upgrading Despina or Python.",
    )
    parser.add_argument("folder", type=folder, metavar="DIR", help="where to put include/ and lib/")
    java = parser.add_mutually_exclusive_group()
    java.add_argument("--jna", type=Path, metavar="JAR", help="JNA's jar (default: that of Debian's libjna-java)")
    java.add_argument("--no-java", action="store_true", help="leave out the Java binding")
    flags = parser.parse_args(arguments)
    root = flags.folder.absolute()
    try:
        print("Wrote:", *write_headers(root), sep="\n  ")
        include = shlex.quote(f"-I{root / 'include'}")
        print(f"A compiled backend:\n  c++ -shared -fPIC {include} NAME.cc -o libtriton_NAME.so")
        files = build_library(root)
        print("Built:", *files, sep="\n  ")
        print(f"C and C++:\n  export PKG_CONFIG_PATH={shlex.quote(str(files[-1].parent))}")
        print("  cc main.c $(pkg-config --cflags --libs despina)")
        if not flags.no_java:
            _build_java(root, flags.jna)
    except BuildError as error:
        print(f"despina: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"despina: cannot write to {error.filename or root}: {error.strerror}", file=sys.stderr)
        return 1
    return 0


def _build_java(root: Path, given_jna: Path | None) -> None:
    """Builds the Java binding. A failure is an error only if --jna was given, and otherwise a note."""
    try:
        if not (jna := given_jna or find_jna()):
            raise BuildError("JNA was not found; install libjna-java, or give --jna JAR")
        print(f"Java:\n  java -cp {shlex.quote(str(build_jar(root, jna)))} Main.java")
    except BuildError as error:
        if given_jna:
            raise
        print(f"The Java binding was not built: {error}")
