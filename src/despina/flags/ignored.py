"""Triton's flags that have no effect here. docs/reference/flags.md has the same list."""

import argparse
from collections.abc import Iterator

_ONE_LOOP = "one event loop serves all connections"
_PER_WORKER = "each worker's framework manages its own memory and devices"

# Accepted with a warning: results are the same without them.
_NO_EFFECT = {
    _ONE_LOOP: """http-thread-count grpc-infer-thread-count buffer-manager-thread-count
        grpc-infer-allocation-pool-size grpc-max-response-pool-size sagemaker-thread-count vertex-ai-thread-count""",
    _PER_WORKER: """pinned-memory-pool-byte-size cuda-memory-pool-byte-size cuda-virtual-address-size enable-peer-access
        min-supported-compute-capability model-load-gpu-limit host-policy""",
    "the local and Redis caches are built in": "cache-directory",
    "agents are Python packages, found by entry point": "repoagent-directory",
    "each model's inputs tell how it takes a prompt": "backend",
    "Despina has no Uvicorn; see --log-verbose": "uvicorn-log-level",
    "tool calls are parsed as they come, in the form that the chat template shows": """tool-call-parser
        max-tool-call-parse-bytes""",
}

NO_EFFECT = {flag: reason for reason, flags in _NO_EFFECT.items() for flag in flags.split()}


def add_to(parser: argparse.ArgumentParser) -> None:
    for flag in NO_EFFECT:
        parser.add_argument(f"--{flag}", dest=flag, help=argparse.SUPPRESS)


def warnings(flags: argparse.Namespace) -> Iterator[str]:
    for flag, reason in NO_EFFECT.items():
        value = getattr(flags, flag)
        # Turning peer access off asks for just what Despina does.
        if value is not None and not (flag == "enable-peer-access" and value.lower() in ("false", "off", "0")):
            yield f"--{flag} has no effect: {reason}"
