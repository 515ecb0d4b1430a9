"""Despina from source: that of this tree, or of a git revision."""

import compileall
import dataclasses
import os
import subprocess
from pathlib import Path

from bench.errors import BenchError
from bench.serving.servers import CHECKOUT, ServerSpec, despina


def has_revision(revision: str) -> bool:
    try:
        return subprocess.run(["git", "-C", CHECKOUT, "cat-file", "-e", revision], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def server_from_source(name: str, source: Path) -> ServerSpec:
    # Under PYTHONDONTWRITEBYTECODE, each process of a fresh export would otherwise compile its modules again.
    compileall.compile_dir(source, quiet=2)
    return dataclasses.replace(despina(), name=name, environment=os.environ | {"PYTHONPATH": str(source)})


def export_source(revision: str, folder: Path) -> Path:
    """Extracts `src` at a git revision into `folder`, and returns its path."""
    archive = subprocess.run(["git", "-C", CHECKOUT, "archive", revision, "src"], stdout=subprocess.PIPE)
    if archive.returncode:
        raise BenchError(f"git cannot export src at {revision}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"
