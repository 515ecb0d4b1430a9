"""Builds backends, and writes the models that probe.cc serves."""

from pathlib import Path

from tests.support.installing import CHECKOUT, require, run
from tests.support.repositories import FOREVER, write_model

HEADERS = CHECKOUT / "src/despina/sdk/c/include"
PROBE = Path(__file__).with_name("probe.cc")


def ports(inputs, outputs, dims="[1]"):
    """Each of `inputs` and `outputs` maps names to datatypes."""
    return "".join(
        f'{role} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} {more}}}\n'
        for role, tensors, more in (("input", inputs, "optional: true " * (len(inputs) > 1)), ("output", outputs, ""))
        for name, datatype in tensors.items()
    )


_NUMBERS = ports({"X": "INT32"}, {"Y": "INT32"})
_DECOUPLED = "model_transaction_policy { decoupled: true }\n"
_STATE = f"""sequence_batching {{ {FOREVER} oldest {{ max_candidate_sequences: 2 }} state {{
    input_name: "SUM_IN" output_name: "SUM_OUT" data_type: TYPE_INT32 dims: [1]
    initial_state {{ name: "zero" data_type: TYPE_INT32 dims: [1] zero_data: true }} }} }}"""
_ECHOED = {"X": "INT32", "F": "FP64", "S": "STRING"}
CONFIGS = {
    "echo": "max_batch_size: 8 dynamic_batching {}\n"
    + ports(_ECHOED, {f"{name}_OUT": datatype for name, datatype in _ECHOED.items()}, "[-1]"),
    "completed": "",
    "view": ports({"X": "INT32"}, {"TEXT": "STRING"}),
    "late": _NUMBERS,
    "flag_later": _NUMBERS,
    "caller": _NUMBERS,
    "measure": _NUMBERS,
    "stream": _NUMBERS + _DECOUPLED,
    "iterate": _NUMBERS + _DECOUPLED + f"sequence_batching {{ {FOREVER} iterative_sequence: true }}",
    "sum": _NUMBERS + _STATE,
    "late_sum": _NUMBERS + _STATE,
    "misbehave": ports({"X": "INT32"}, {"Y": "INT32", "TEXT": "STRING"}),
    "refuses": _NUMBERS,
}


def compile_backend(source, library, *flags, headers=HEADERS):
    require("c++")
    library.parent.mkdir(parents=True, exist_ok=True)
    run("c++", "-std=c++17", "-Wall", "-Werror", "-shared", "-fPIC", f"-I{headers}", *flags, source, "-o", library)
    return library


def probe_models(repository, *names, instances=1):
    for name in names:
        config = f'backend: "probe"\ninstance_group {{ kind: KIND_CPU count: {instances} }}\n{CONFIGS[name]}'
        write_model(repository, name, config, {})
    return repository
