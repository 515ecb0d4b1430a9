"""llama.cpp's server: how it is launched, which build it is, and the trial that finds its fastest settings."""

import re
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from bench.errors import BenchError
from bench.llm_servers.workloads import Workload
from bench.serving.process import serving
from bench.serving.servers import CHECKOUT, LLAMA_CPP, LOOPBACK, PEERS, ServerSpec, peer_environment
from despina.core.system.machine import usable_cpus

_LAUNCHER = PEERS / "llama-server"
INSTALL_COMMAND = f"{_LAUNCHER.relative_to(CHECKOUT)} --install"
# The better of two, taken in turn, since a slow moment of the machine must not cost the peer its fastest settings.
TRIAL_PASSES = 2
# Flash attention, the KV cache's type, and whether slots share one cache. An 8-bit cache was no faster on any workload.
_ONE_SLOT = ("-fa on", "-fa off", "-fa on -ctk f32 -ctv f32", "-fa off -ctk f32 -ctv f32")
_MANY_SLOTS = ("-fa on -kvu", "-fa on", "-fa off")


def is_installed() -> bool:
    return subprocess.run([_LAUNCHER, "--is-installed"]).returncode == 0


def model_file(weights: str) -> Path:
    """Returns the GGUF file whose weights are of this type: Q8_0 or F16."""
    folder = subprocess.run([_LAUNCHER, "--print-models"], stdout=subprocess.PIPE, text=True, check=True).stdout
    return Path(folder.strip(), f"{weights}.gguf")


def server(weights: str, settings: str) -> ServerSpec:
    # No row returns to an earlier prompt, so copying each one to its cache in RAM would only cost it time.
    flags = f"--host {LOOPBACK} --offline --threads {usable_cpus()} --cache-ram 0 {settings}"
    command = (str(_LAUNCHER), "--model", str(model_file(weights)), *flags.split())
    environment = {name: value for name, value in peer_environment().items() if not name.startswith("LLAMA_")}
    return ServerSpec(LLAMA_CPP, command, environment, frozenset(), ready_path="/health", port_flag="--port")


def describe_build() -> str:
    """Returns the commit and the CPU features that the server was compiled with, as it reports them itself."""
    with serving(server("Q8_0", "-c 256 --verbosity 4"), []) as running:
        commit = running.get_json("/props")["build_info"].rpartition("-")[2]
        features = re.search(r"system_info: .*CPU : (.*)", running.log.read_text(errors="replace"))
        if not features:
            raise BenchError("its log does not name its CPU features")
    return f"{commit} (built with {' '.join(re.findall(r'([A-Z0-9_]+) = 1', features[1]))})"


@cache
def fastest_settings(weights: str, workload: Workload) -> str:
    """Runs the workload with each of the settings that are worth a trial, and returns the flags of the fastest."""
    slots = f"-np {workload.requests} -c {workload.requests * workload.context}"
    candidates = _ONE_SLOT if workload.requests == 1 else _MANY_SLOTS
    figures: dict[str, list[float]] = {f"{slots} {flags}": [] for flags in candidates}
    with ExitStack() as stack:
        servers = {settings: stack.enter_context(serving(server(weights, settings), [])) for settings in figures}
        for number in range(TRIAL_PASSES):
            for settings, running in servers.items():
                figures[settings].append(workload.run(running.http_address, number)[0][workload.figure])
    best_of = max if workload.figure.higher_is_better else min
    for settings, values in figures.items():
        print(f"  trial of {settings}: {best_of(values):,.1f} {workload.figure.value}", file=sys.stderr)
    return best_of(figures, key=lambda settings: best_of(figures[settings]))
