"""A model's instance groups: their defaults, and whether this machine can run them."""

from typing import Any

from despina.core.errors import listing, quote
from despina.repository.backends import ONNX
from despina.repository.faults import Report

_ONNX_CPU_INSTANCES = 2


def resolve_instance_groups(config: Any, gpus: tuple[int, ...], report: Report) -> None:
    """Gives every group a name, a count, and a kind other than KIND_AUTO."""
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    for index, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{index}"
        was_auto = group.kind == group.KIND_AUTO
        if was_auto:
            group.kind = group.KIND_GPU if gpus and set(group.gpus) <= set(gpus) else group.KIND_CPU
        if group.count < 1:
            group.count = _ONNX_CPU_INSTANCES if config.backend == ONNX and group.kind == group.KIND_CPU else 1
        if group.kind == group.KIND_GPU and not group.gpus:
            group.gpus.extend(gpus)
        _check_group(group, index, was_auto, gpus, report)
    if all(group.passive for group in config.instance_group):
        report.warn(("instance_group", 0, "passive"), "every instance is passive, so none takes requests")


def _check_group(group: Any, index: int, was_auto: bool, gpus: tuple[int, ...], report: Report) -> None:
    path = ("instance_group", index)
    subject = f"instance group {quote(group.name)}"
    absent = [gpu for gpu in group.gpus if gpu not in gpus]
    if not gpus and (group.kind == group.KIND_GPU or (was_auto and absent)):
        fix = "write kind: KIND_CPU" + (" and remove gpus" if group.gpus else "")
        fix += ", or KIND_MODEL for a Python model that picks its own device"
        report.fault(
            (*path, "gpus" if was_auto else "kind"), f"{subject} needs a GPU, but no GPUs are available; {fix}"
        )
    elif absent and (was_auto or group.kind == group.KIND_GPU):
        report.fault((*path, "gpus"), f"{subject} names GPU {listing(absent)}; choose from {listing(gpus)}")
    elif group.gpus and group.kind != group.KIND_GPU:
        report.fault((*path, "gpus"), f"{subject} lists gpus, but its kind is not KIND_GPU; remove gpus")
    if group.profile:
        report.fault((*path, "profile"), f"{subject} has a profile, which only TensorRT models can; remove it")
