"""The errors, warnings and notes that a check collects."""

import enum
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from despina.repository.config.faults import Fault, Report

# A message is "what is wrong; the fix". A quoted name may hold a semicolon of its own.
_PROBLEM = re.compile(r"""(?:(?<!\w)'[^'\n]*'|"[^"\n]*"|.)*?(?=; |$)""", re.DOTALL)
_SUGGESTION = re.compile(r"\(did you mean (.+)\?\)")


class Severity(str, enum.Enum):
    """How serious a finding is."""

    ERROR = "error"  # the server would not load the model
    WARNING = "warning"  # it may load, but not do what was meant
    NOTE = "note"  # something could not be checked, or is left to others


@dataclass(frozen=True)
class Finding:
    """One problem, with its place and its fix."""

    severity: Severity
    file: Path
    line: int | None
    problem: str
    fix: str  # empty if none is known


class Findings:
    """The findings about one model, each once. They iterate with the config's first, and then by file and line."""

    def __init__(self) -> None:
        self._found: dict[Finding, None] = {}

    def __iter__(self) -> Iterator[Finding]:
        return iter(sorted(self._found, key=lambda each: (each.file.suffix != ".pbtxt", each.file, each.line or 0)))

    @property
    def has_errors(self) -> bool:
        return any(each.severity is Severity.ERROR for each in self._found)

    def add(self, severity: Severity, *faults: Fault, fix: str = "") -> None:
        """Adds faults, each split into its problem and its fix. `fix` is for a message that has none of its own."""
        for fault in faults:
            problem, own_fix = _split_problem_and_fix(fault.text)
            self._found[Finding(severity, fault.file, fault.line, problem, own_fix or fix)] = None

    def error(self, *faults: Fault, fix: str = "") -> None:
        self.add(Severity.ERROR, *faults, fix=fix)

    def warning(self, *faults: Fault) -> None:
        self.add(Severity.WARNING, *faults)

    def note(self, fault: Fault) -> None:
        self.add(Severity.NOTE, fault)

    def add_report(self, report: Report) -> None:
        self.error(*report.faults)
        self.warning(*report.warnings)


class NonRaisingReport(Report):
    """A report that never raises, so that the server's checks go on where they would stop at the first fault."""

    def raise_faults(self) -> None:
        """Does nothing: the faults stay in `faults`."""


def _split_problem_and_fix(text: str) -> tuple[str, str]:
    match = _PROBLEM.match(text)
    assert match
    problem, fix = match[0].strip(), text[match.end() + 2 :].strip()
    if not fix and (meant := _SUGGESTION.search(problem)):
        fix = f"write {meant[1]}"
    elif not fix and " has no effect" in problem:
        fix = "remove it, unless it is there for Triton or for another machine"
    return problem, fix
