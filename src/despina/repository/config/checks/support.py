"""What a config can ask for that this server refuses, or accepts to no effect, as in docs/reference/config.md."""

from despina.repository.backends.known import BUILT_IN, ONNX, PYTHON, TENSORFLOW, is_compiled, is_python_based
from despina.repository.config.faults import Report
from despina.repository.config.fields import dotted_name, walk_fields
from despina.schema import ConfigMessage

# Backends that a repository may name, each with what to use in its place.
REFUSED = {
    "backend dali": 'write the same steps in a model.py with backend: "python"',
    "backend tensorrtllm": 'name the Hugging Face model in a model.yaml, with backend: "llm"',
}

_NOT_PINNED = "tensors are copied to and from a GPU without pinned memory"
NO_EFFECT = {
    "instance_group.host_policy": "instances are not pinned to cores",
    "instance_group.secondary_devices": "TensorRT runs on GPUs only, and on no DLA",
    "optimization.cuda": "no backend captures CUDA graphs, or changes how it waits for a GPU",
    "optimization.eager_batching": "an instance gets its next batch when it has finished the last",
    "optimization.gather_kernel_buffer_threshold": "a batch is joined on the host",
    "optimization.input_pinned_memory": _NOT_PINNED,
    "optimization.output_pinned_memory": _NOT_PINNED,
    "optimization.priority": "all CUDA streams have the same priority",
    "sequence_batching.state.use_growable_memory": "a state is kept in the host's memory, at the size that it has",
    "sequence_batching.state.use_same_buffer_for_input_output": "a request that fails must leave the state as it was",
}
NO_EFFECT_ON_MOST_BACKENDS = dict.fromkeys(
    (
        "model_operations.op_library_filename",
        "optimization.execution_accelerators.cpu_execution_accelerator",
        "optimization.execution_accelerators.gpu_execution_accelerator",
        "optimization.graph",
    ),
    "only ONNX Runtime and TensorFlow use it",
)
NO_EFFECT_ON_EXECUTE = ("batch_input", "batch_output")
NO_EFFECT_WITHOUT_PRIORITIES = dict.fromkeys(
    ("dynamic_batching.default_priority_level", "dynamic_batching.priority_queue_policy"),
    "priority_levels is not set; set that, or remove this",
)


def check_response_cache(config: ConfigMessage, report: Report) -> None:
    path = ("response_cache", "enable")
    if config.response_cache.enable and config.HasField("sequence_batching"):
        report.fault(path, "response_cache cannot go with sequence_batching, whose answers depend on state; remove one")
    if config.response_cache.enable and config.model_transaction_policy.decoupled:
        report.fault(path, "response_cache cannot go with a decoupled model, whose answer is a stream; remove one")


def warn_of_ignored_fields(config: ConfigMessage, report: Report) -> None:
    """Warns of fields that are set but have no effect. Must run before defaults are filled in, or it warns of those."""
    reasons = dict(NO_EFFECT)
    in_python = config.backend == PYTHON or is_python_based(config.backend, config.runtime)
    # Another package's backend sees the whole config, and may use any of it.
    if config.backend not in (ONNX, TENSORFLOW) and (in_python or config.backend in ("", *BUILT_IN)):
        reasons |= NO_EFFECT_ON_MOST_BACKENDS
    if is_compiled(config.runtime):  # it sees the whole config too
        reasons = {field: why for field, why in NO_EFFECT.items() if not field.startswith("optimization")}
    if not config.dynamic_batching.priority_levels:
        reasons |= NO_EFFECT_WITHOUT_PRIORITIES
    for path, _, _ in walk_fields(config):
        if reason := reasons.pop(dotted_name(path), None):
            report.warn(path, f"{dotted_name(path)} has no effect here: {reason}")


def warn_of_fields_for_whole_batches(config: ConfigMessage, report: Report) -> None:
    """Warns of the fields that have no effect on a Python model without execute_stacked."""
    for field in NO_EFFECT_ON_EXECUTE:
        if getattr(config, field):
            problem = f"{field} has no effect on execute, which gets separate requests"
            report.warn((field,), f"{problem}; remove it, or write execute_stacked")
