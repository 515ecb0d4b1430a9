"""The servers that are compared, and how each is launched."""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from bench.errors import BenchError

CHECKOUT = Path(__file__).parents[2]
PEERS = CHECKOUT / "scripts" / "peers"
LOOPBACK = "127.0.0.1"
API_KEY = "bench-0123456789abcdef0123456789abcdef"  # no secret: its server listens on loopback, for one load


@dataclass(frozen=True)
class ServerSpec:
    """How to start one of the compared servers, and which backends it has."""

    name: str
    command: tuple[str, ...]  # takes Triton's flags; no wrapper, whose start-up would count as time to ready
    environment: Mapping[str, str]
    backends: frozenset[str]
    ready_path: str = ""  # what answers once it is ready, for a server without Triton's health routes
    requires_api_key: bool = False
    port_flag: str = ""  # the flag for its HTTP port, for a server that does not take Triton's flags


def despina() -> ServerSpec:
    addresses = (f"--{service}-address={LOOPBACK}" for service in ("http", "grpc", "metrics"))
    command = (sys.executable, "-m", "despina", "serve", *addresses)
    return ServerSpec("despina", command, dict(os.environ), frozenset({"python", "onnxruntime"}))


def with_api_key(server: ServerSpec) -> ServerSpec:
    return replace(server, environment={**server.environment, "DESPINA_API_KEY": API_KEY}, requires_api_key=True)


def with_interpreted_build(server: ServerSpec) -> ServerSpec:
    """Returns Despina set to run from the checkout's source, ahead of any compiled build on PYTHONPATH."""
    folders = filter(None, (str(CHECKOUT / "src"), server.environment.get("PYTHONPATH")))
    from_source = replace(server, environment={**server.environment, "PYTHONPATH": os.pathsep.join(folders)})
    if (build := build_of(from_source)) != "interpreted":
        raise BenchError(f"the `interpreted` rows need an interpreted build, and that in {CHECKOUT / 'src'} is {build}")
    return from_source


def build_of(server: ServerSpec) -> str:
    """Returns the build that `despina --version` reports in the server's environment: compiled or interpreted."""
    command = (sys.executable, "-m", "despina", "--version")
    result = subprocess.run(command, env=server.environment, capture_output=True, text=True)
    if result.returncode:
        raise BenchError(f"`despina --version` failed: {result.stderr}")
    build = re.search(r"\((compiled|interpreted)\)", result.stdout)
    return build[1] if build else "unknown"


def peer_environment() -> dict[str, str]:
    """Returns the environment without PYTHONPATH, where a peer could find Despina's `triton_python_backend_utils`."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def triton() -> ServerSpec:
    """Returns the command that starts the real Triton, which is installed first if need be."""
    command = (PEERS / "tritonserver", "--print-command")
    launcher = subprocess.run(command, env=peer_environment(), stdout=subprocess.PIPE, text=True)
    if launcher.returncode:
        raise BenchError("Triton could not be installed; `--servers despina` runs without it")
    words = launcher.stdout.splitlines()
    settings = list(takewhile(lambda word: "=" in word, words))
    environment = peer_environment() | dict(setting.split("=", 1) for setting in settings)
    return ServerSpec("triton", tuple(words[len(settings) :]), environment, frozenset({"python"}))


SERVERS: dict[str, Callable[[], ServerSpec]] = {"despina": despina, "triton": triton}
SUBJECT = "despina"
BASELINE = "triton"
# Baselines that take Triton's place in some rows.
BARE = "bare"  # the same work on the framework alone
REFERENCE = "reference"  # another way to the same model, which the row names
ONE_INSTANCE = "one instance"
ONE_LOOP = "one loop"
PEER = "peer"  # the other server that the row names
LLAMA_CPP = "llama.cpp"
RELEASE = "b2a3c8e"  # Despina at this commit
