"""Checks a Hugging Face model's options and task without its weights, which may be a download of many gigabytes."""

import importlib.util
import re
from pathlib import Path

from despina.backend import BackendError
from despina.core.errors import quote
from despina.core.model_names import is_gguf_name
from despina.core.system.text import decode
from despina.repository.config.faults import Fault
from despina.runtime.backends.llm.options import local_model, read_options, refuse_max_batch_size
from despina.tools.check.checked_model import CheckedModel
from despina.tools.check.logged import logged_warnings

_PACKAGES = ("torch", "transformers", "llguidance", "yaml")
_QUANTIZED_PACKAGES = ("gguf", "openvino")


def check_language_model(checked: CheckedModel, file: Path) -> bool:
    """Reports the faults of a model's packages, model.yaml, task and batching. Returns whether its task is known."""
    assert checked.draft
    findings = checked.findings
    missing = [name for name in _PACKAGES if not importlib.util.find_spec(name)]
    task = _check_options(checked, file, detects=not missing) if "yaml" not in missing else None
    if task in ("embed", "score") and not importlib.util.find_spec("sentence_transformers"):
        missing.append("sentence_transformers")
    if task == "transcription" and not importlib.util.find_spec("av"):
        missing.append("av")
    if missing and not checked.draft.environment:
        problem = f"this model needs {' and '.join(missing)}, which {'are' if missing[1:] else 'is'} not installed"
        extras = "llm,audio" if "av" in missing else "llm"
        findings.error(Fault(file, None, f"{problem}; pip install 'despina[{extras}]'"))
    try:
        if task in ("generate", "transcription"):
            refuse_max_batch_size(checked.draft.config)
    except BackendError as error:
        findings.error(checked.fault_at(("max_batch_size",), str(error)))
    return task is not None


def _check_options(checked: CheckedModel, file: Path, detects: bool) -> str | None:
    """Checks a model.yaml. Returns the model's task: None after a fault, or if only the Hub can tell."""
    findings = checked.findings
    task = None
    try:
        with logged_warnings() as warnings:
            options = read_options(file)
        if not local_model(name := options.model, file.parent):
            findings.note(_locate_message(file, f"{quote(name)} is not looked up on the Hub; the server downloads it"))
        missing = [each for each in _QUANTIZED_PACKAGES if not importlib.util.find_spec(each)]
        if missing and (options.quantization or is_gguf_name(name)) and checked.draft and not checked.draft.environment:
            fix = "pip install 'despina[quantized]'"
            findings.error(Fault(file, None, f"a quantized model needs {' and '.join(missing)}; {fix}"))
        if detects:
            from despina.runtime.backends.hub.detection import task_without_download

            task = task_without_download(options, file.parent)
    except BackendError as error:
        findings.error(_locate_message(file, str(error)), fix="correct it")
    except OSError as error:
        findings.error(Fault(file, None, f"the file cannot be read ({error.strerror}); make it a readable file"))
    findings.warning(*(_locate_message(file, warning) for warning in warnings))
    return task


def _locate_message(file: Path, message: str) -> Fault:
    """Places a message at the line it gives, or else at the first that has what it quotes or starts with."""
    if match := re.fullmatch(rf"{re.escape(str(file))}(?::([0-9]+))?: (.*)", message, re.DOTALL):
        message = match[2]
        if match[1]:
            return Fault(file, int(match[1]), message)
    about = re.match(r"(\w+) must be|[^']*'([^']+)'", message)
    lines = enumerate(decode(file.read_bytes(), "replace").split("\n"), 1) if about else ()
    return Fault(file, next((at for at, text in lines if about and (about[1] or about[2]) in text), None), message)
