"""A model's instance groups: their defaults, and whether this machine can run them."""

from collections.abc import Sequence
from typing import Any

from despina.core.errors import listing, quote
from despina.core.parameters import EXECUTION_ENV_PATH
from despina.core.system.gpus import Gpu
from despina.repository.backends.known import TENSORRT, KnownBackend
from despina.repository.config.faults import Report
from despina.schema import ConfigMessage

_FALLBACK = "start the server with --gpu-fallback=cpu"


def resolve_instance_groups(
    config: ConfigMessage, backend: KnownBackend, gpus: Sequence[Gpu], gpu_fault: str, falls_back: bool, report: Report
) -> None:
    """Gives every group a name, a count, and a kind other than KIND_AUTO."""
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    obstacle = _why_no_gpu(config, backend, gpus, gpu_fault)
    for index, group in enumerate(config.instance_group):
        path = ("instance_group", index)
        group.name = group.name or f"{config.name}_{index}"
        subject = f"instance group {quote(group.name)}"
        was_auto = group.kind == group.KIND_AUTO
        if was_auto:
            group.kind = group.KIND_GPU if group.gpus or not obstacle or not backend.runs_on_cpu else group.KIND_CPU
            if group.kind == group.KIND_CPU and gpus and backend.runs_on_gpu:
                report.warn(path, f"{subject} runs on the CPU, though there is a GPU: {obstacle}")
        if group.kind == group.KIND_GPU and obstacle:
            if backend.moves_to_cpu or (falls_back and backend.runs_on_cpu):
                why = ", though it asks for a GPU" if backend.moves_to_cpu else " (--gpu-fallback=cpu)"
                report.warn(path, f"{subject} runs on the CPU{why}: {obstacle}")
                group.kind = group.KIND_CPU
                group.ClearField("gpus")
            else:
                use_cpu = f"; write kind: KIND_CPU{' and remove gpus' * bool(group.gpus)}, or {_FALLBACK}"
                fix = use_cpu if backend.runs_on_cpu else ""
                report.fault((*path, "gpus" if was_auto else "kind"), f"{subject} needs a GPU, but {obstacle}{fix}")
        elif group.kind == group.KIND_GPU:
            _resolve_gpus(group, subject, gpus, path, report)
        elif group.gpus:
            report.fault((*path, "gpus"), f"{subject} lists gpus, but its kind is not KIND_GPU; remove gpus")
        elif not backend.runs_on_cpu:
            report.fault((*path, "kind"), f"the {config.backend} backend runs only on a GPU; write kind: KIND_GPU")
        if group.count < 1:
            group.count = backend.cpu_instances if group.kind == group.KIND_CPU else 1
        if group.profile and config.backend != TENSORRT:
            report.fault((*path, "profile"), f"{subject} has a profile, which only TensorRT models can; remove it")
    if all(group.passive for group in config.instance_group):
        problem = "every instance is passive, so none takes requests"
        report.warn(("instance_group", 0, "passive"), f"{problem}; remove passive from one group, or add another")


def _why_no_gpu(config: ConfigMessage, backend: KnownBackend, gpus: Sequence[Gpu], gpu_fault: str) -> str:
    """Returns why the model cannot run on a GPU here, or "" if it can."""
    if not backend.runs_on_gpu:
        return f"the {config.backend} backend runs only on the CPU"
    if not gpus:
        return "no GPUs are available" + f" ({gpu_fault})" * bool(gpu_fault)
    # A model with its own environment has another build of the framework than the server's.
    fix = "" if EXECUTION_ENV_PATH in config.parameters else backend.why_no_gpu()
    return fix and f"the installed framework cannot use one ({fix})"


def _resolve_gpus(group: Any, subject: str, gpus: Sequence[Gpu], path: tuple[str, int], report: Report) -> None:
    """Checks the GPUs that a group lists. If it lists none, gives it all of them."""
    if absent := [id for id in group.gpus if not 0 <= id < len(gpus)]:
        fix = f"choose from {', '.join(map(str, gpus))}"
        report.fault((*path, "gpus"), f"{subject} names GPU {listing(absent)}, which does not exist; {fix}")
    elif len(set(group.gpus)) < len(group.gpus):
        report.fault((*path, "gpus"), f"{subject} names a GPU twice; for more instances on one, raise count")
    elif not group.gpus:
        group.gpus.extend(range(len(gpus)))
