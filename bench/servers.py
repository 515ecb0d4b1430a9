"""The servers that are compared, and how each is launched."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from bench.errors import BenchError

PEERS = Path(__file__).parent.parent / "scripts" / "peers"
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Server:
    name: str
    command: tuple[str, ...]
    """Takes Triton's flags. No wrapper, whose own start-up would count as time to ready."""
    environment: Mapping[str, str]
    backends: frozenset[str]
    ready_path: str = ""
    """For a server that does not speak all of Triton's protocol: what answers once it is ready."""


def despina() -> Server:
    addresses = (f"--{service}-address={LOOPBACK}" for service in ("http", "grpc", "metrics"))
    command = (sys.executable, "-m", "despina", "serve", *addresses)
    return Server("despina", command, dict(os.environ), frozenset({"python", "onnxruntime"}))


def triton() -> Server:
    """Installs Triton if need be."""
    launcher = subprocess.run([PEERS / "tritonserver", "--print-command"], stdout=subprocess.PIPE, text=True)
    if launcher.returncode:
        raise BenchError("Triton could not be installed; `--servers despina` runs without it")
    words = launcher.stdout.splitlines()
    settings = list(takewhile(lambda word: "=" in word, words))
    environment = os.environ | dict(setting.split("=", 1) for setting in settings)
    return Server("triton", tuple(words[len(settings) :]), environment, frozenset({"python"}))


SERVERS: dict[str, Callable[[], Server]] = {"despina": despina, "triton": triton}
SUBJECT = "despina"
BASELINE = "triton"
BARE = "bare"
"""In a server's place: the same work on the framework alone."""
REFERENCE = "reference"
"""In a server's place: another way to the same model, which the row names."""
ONE_INSTANCE = "one instance"
ONE_SERVER = "one server"
PEER = "peer"
"""In a server's place: the one that the row names."""
