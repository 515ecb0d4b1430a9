"""Each parameter reaches ONNX Runtime: a spy in the worker prints the options that the session really has."""

import json
import os

import numpy as np
import pytest

from despina.core.system.machine import usable_cpus
from tests.support.array_calls import assert_same, failure, infer, lines
from tests.support.repositories import onnx_model

SPY = """
import json, sys
if "launch.py" in " ".join(sys.orig_argv):
    import onnxruntime

    def entry(get, key):
        try:
            return get(key)
        except RuntimeError:
            return None

    def run(self, wanted, feed, run_options, run=onnxruntime.InferenceSession.run):
        options = self.get_session_options()
        print("options", json.dumps({
            "intra": options.intra_op_num_threads,
            "inter": options.inter_op_num_threads,
            "mode": options.execution_mode.name,
            "arena": options.enable_cpu_mem_arena,
            "pattern": options.enable_mem_pattern,
            "level": options.graph_optimization_level.name,
            "allocator": entry(options.get_session_config_entry, "session.use_device_allocator_for_initializers"),
            "spin": [entry(options.get_session_config_entry, f"session.{key}") for key in (
                "force_spinning_stop", "intra_op.spin_duration_us", "inter_op.spin_duration_us"
            )],
            "shrink": entry(run_options.get_run_config_entry, "memory.enable_memory_arena_shrinkage"),
        }))
        return run(self, wanted, feed, run_options)

    onnxruntime.InferenceSession.run = run
"""
SHRINKAGE = "memory.enable_memory_arena_shrinkage"
DEFAULTS = {
    "intra": max(1, usable_cpus() - 1),  # for two instances
    "inter": 0,
    "mode": "ORT_SEQUENTIAL",
    "arena": True,
    "pattern": True,
    "level": "ORT_ENABLE_ALL",
    "allocator": None,
    "spin": ["1", "50", "50"],
    "shrink": None,
}


def parameters(values):
    return "".join(f'parameters {{ key: "{k}" value {{ string_value: "{v}" }} }}\n' for k, v in values.items())


def level(number):
    return f"optimization {{ graph {{ level: {number} }} }}\n"


# A config, and how the options differ from DEFAULTS.
CASES = {
    "plain": ("", {}),
    "threads": (
        level(-1) + parameters({"intra_op_thread_count": 3, "inter_op_thread_count": 2, "execution_mode": 1}),
        {"intra": 3, "inter": 2, "mode": "ORT_PARALLEL", "level": "ORT_ENABLE_BASIC"},
    ),
    "no_arena": (
        level(1) + parameters({"enable_mem_arena": 0, "enable_mem_pattern": 0, SHRINKAGE: "cpu:0"}),
        {"arena": False, "pattern": False, "level": "ORT_ENABLE_EXTENDED"},
    ),
    "shrinking": (
        level(2) + parameters({SHRINKAGE: "cpu:0;gpu:0", "session.use_device_allocator_for_initializers": 1}),
        {"shrink": "cpu:0", "allocator": "1", "level": "ORT_DISABLE_ALL"},
    ),
    "spinning": (
        parameters({"session.force_spinning_stop": 0, "session.intra_op.spin_duration_us": 2000}),
        {"spin": ["0", "2000", "50"]},
    ),
    "unknown": (
        "instance_group { count: 1 }\n"
        + parameters({"intra_op_threads": 7, "gpu_mem_limit": 1, "intra_op_thread_count": -1}),
        {"intra": usable_cpus()},
    ),
}
NEGATE = "g (float[N, 1] X) => (float[N, 1] Y) { Y = Neg(X) }"


@pytest.fixture(scope="module")
def spying(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spy")
    (folder / "sitecustomize.py").write_text(SPY)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory, spying):
    root = tmp_path_factory.mktemp("models")
    for name, (config, _) in CASES.items():
        onnx_model(root, name, config, NEGATE)
    onnx_model(root, "wrong", parameters({"intra_op_thread_count": "many"}), NEGATE)
    onnx_model(root, "no_library", 'model_operations { op_library_filename: "./absent.so" }', NEGATE)
    return serve_for_module(root, "--exit-on-error=false", env=spying)


def options_of(server, model):
    assert_same(infer(server, model, {"X": np.float32([[2]])}), {"Y": np.float32([[-2]])})
    return json.loads(server.wait_for_log(rf"\[{model}:1\] options (.*)")[1])


@pytest.mark.parametrize("model", CASES)
def test_the_session_has_the_options_that_the_config_asks_for(server, model):
    assert options_of(server, model) == {**DEFAULTS, **CASES[model][1]}


def test_an_unknown_parameter_gets_one_warning_and_a_suggestion(server):
    (warning,) = lines(server, "[unknown:1]", "'intra_op_threads' has no effect")
    assert warning.startswith("W")
    assert "did you mean 'intra_op_thread_count'" in warning
    assert len(lines(server, "'gpu_mem_limit' has no effect")) == 1
    assert not lines(server, "[threads:1]", "no effect")


def test_shrinking_an_arena_that_does_not_exist_gets_a_warning(server):
    assert len(lines(server, "[shrinking:1]", SHRINKAGE, "'gpu:0'")) == 1
    assert len(lines(server, "[no_arena:1]", SHRINKAGE, "'cpu:0'")) == 1


def test_a_wrong_value_or_a_missing_library_fails_the_load(server):
    assert "'intra_op_thread_count' must be a whole number" in failure(server, "wrong")
    assert "model_operations: cannot load './absent.so'" in failure(server, "no_library")


def test_backend_config_sets_defaults_that_a_model_can_override(serve, tmp_path, spying):
    onnx_model(tmp_path, "own", parameters({"intra_op_thread_count": 2}), NEGATE)
    onnx_model(tmp_path, "plain", None, NEGATE)
    settings = ("onnxruntime,intra_op_thread_count=5", "onnxruntime,enable_mem_arena=0", "default-max-batch-size=9")
    server = serve(tmp_path, *(f"--backend-config={setting}" for setting in settings), env=spying)
    assert options_of(server, "plain") == {**DEFAULTS, "intra": 5, "arena": False}
    assert options_of(server, "own") == {**DEFAULTS, "intra": 2, "arena": False}
    assert server.client("http").get_model_config("plain")["max_batch_size"] == 9
    assert not lines(server, "no effect")
