"""Checks a language model's options without its weights, which may be a download of many gigabytes."""

import importlib.util
import re
from pathlib import Path

from despina.backend import BackendError
from despina.core.errors import quote
from despina.core.system.text import decode
from despina.repository.config.faults import Fault
from despina.runtime.backends.llm.options import local_folder, read_options, refuse_max_batch_size
from despina.tools.check.checked_model import CheckedModel
from despina.tools.check.logged import logged_warnings

_PACKAGES = ("torch", "transformers", "yaml")


def check_language_model(checked: CheckedModel, file: Path) -> None:
    """Reports the faults of a language model's batching, packages and model.yaml."""
    assert checked.draft
    findings = checked.findings
    try:
        refuse_max_batch_size(checked.draft.config)
    except BackendError as error:
        findings.error(checked.fault_at(("max_batch_size",), str(error)))
    missing = [name for name in _PACKAGES if not importlib.util.find_spec(name)]
    if missing and not checked.draft.environment:
        problem = f"this model needs {' and '.join(missing)}, which {'are' if missing[1:] else 'is'} not installed"
        findings.error(Fault(file, None, f"{problem}; pip install 'despina[llm]'"))
    if "yaml" in missing:
        return
    try:
        with logged_warnings() as warnings:
            name = read_options(file).model
        if local_folder(name, file.parent) is None:
            findings.note(_locate_message(file, f"{quote(name)} is not looked up on the Hub; the server downloads it"))
    except BackendError as error:
        findings.error(_locate_message(file, str(error)), fix="correct it")
    except OSError as error:
        findings.error(Fault(file, None, f"the file cannot be read ({error.strerror}); make it a readable file"))
    findings.warning(*(_locate_message(file, warning) for warning in warnings))


def _locate_message(file: Path, message: str) -> Fault:
    """Places a message at the line it gives, or else at the first that has what it quotes or starts with."""
    if match := re.fullmatch(rf"{re.escape(str(file))}(?::([0-9]+))?: (.*)", message, re.DOTALL):
        message = match[2]
        if match[1]:
            return Fault(file, int(match[1]), message)
    about = re.match(r"(\w+) must be|[^']*'([^']+)'", message)
    lines = enumerate(decode(file.read_bytes(), "replace").split("\n"), 1) if about else ()
    return Fault(file, next((at for at, text in lines if about and (about[1] or about[2]) in text), None), message)
