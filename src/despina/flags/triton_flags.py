"""Triton's flags for what Despina does not do. docs/flags.md has the same lists."""

import argparse
from collections.abc import Iterator

_ONE_LOOP = "one event loop serves all connections"
_PER_WORKER = "each worker's framework manages its own memory and devices"
_NO_CLOUD = "this version has no SageMaker or Vertex AI port"

# Accepted with a warning: results are the same without them.
_NO_EFFECT = {
    _ONE_LOOP: """http-thread-count grpc-infer-thread-count buffer-manager-thread-count
        grpc-infer-allocation-pool-size grpc-max-response-pool-size""",
    _PER_WORKER: """pinned-memory-pool-byte-size cuda-memory-pool-byte-size cuda-virtual-address-size enable-peer-access
        min-supported-compute-capability model-load-gpu-limit host-policy""",
    _NO_CLOUD: """sagemaker-address sagemaker-port sagemaker-safe-port-range sagemaker-thread-count
        vertex-ai-address vertex-ai-port vertex-ai-thread-count vertex-ai-default-model""",
    "the local and Redis caches are built in": "cache-directory",
    "agents are Python packages, found by entry point": "repoagent-directory",
}

# Refused: serving without them would give other results, or leave open what was meant to be closed.
_REFUSED = {
    "use the HTTP port": "allow-sagemaker allow-vertex-ai",
}

# For these, the value that turns the feature off asks for just what Despina does.
_SWITCHES = ("enable-peer-access", "allow-sagemaker", "allow-vertex-ai")

NO_EFFECT = {flag: reason for reason, flags in _NO_EFFECT.items() for flag in flags.split()}
REFUSED = {flag: way_forward for way_forward, flags in _REFUSED.items() for flag in flags.split()}


def add_to(parser: argparse.ArgumentParser) -> None:
    for flag in (*NO_EFFECT, *REFUSED):
        parser.add_argument(f"--{flag}", dest=flag, help=argparse.SUPPRESS)


def warnings(flags: argparse.Namespace) -> Iterator[str]:
    return (f"--{flag} has no effect: {reason}" for flag, reason in NO_EFFECT.items() if _asked_for(flags, flag))


def refusals(flags: argparse.Namespace) -> Iterator[str]:
    return (
        f"--{flag} is not supported in this version; {way_forward}"
        for flag, way_forward in REFUSED.items()
        if _asked_for(flags, flag)
    )


def _asked_for(flags: argparse.Namespace, flag: str) -> bool:
    value = getattr(flags, flag)
    return value is not None and not (flag in _SWITCHES and value.lower() in ("false", "off", "0"))
