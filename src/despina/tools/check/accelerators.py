"""Checks an ONNX model's GPU accelerators by its config, since its file is opened on the CPU."""

from pathlib import Path

from despina.backend import BackendError, Model
from despina.runtime.backends.onnx.providers import choose_providers
from despina.tools.check.checked_model import CheckedModel
from despina.tools.check.logged import logged_warnings


def check_gpu_accelerators(checked: CheckedModel, file: Path) -> None:
    """Reports what an instance on a GPU would refuse or warn of in the accelerators' names and parameters."""
    draft = checked.draft
    assert draft
    kinds = {group.kind for group in draft.config.instance_group}
    if "KIND_GPU" not in kinds:
        return
    model = Model(
        name=draft.name,
        version=max(draft.versions),
        path=file,
        directory=draft.path,
        config=draft.config.json,
        settings={},
        cpus=1,
        instance_count=1,
        kind="GPU",
        gpu=0,
    )
    with logged_warnings() as warnings:
        try:
            choose_providers(model)
        except BackendError as error:
            checked.findings.error(checked.fault_at(("optimization",), str(error)), fix="correct it")
    for warning in warnings:
        if not ("KIND_CPU" in kinds and warning.startswith("cpu_")):  # the other instances use that
            checked.findings.warning(checked.fault_at(("optimization",), warning))
