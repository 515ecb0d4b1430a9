"""A row's figures with their limits, as a Markdown table or as data for the JSON report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

MIB = 1 << 20
AS_COUNT, AS_MIB, AS_MS, AS_US = "{:,.0f}", "{:,.0f} MiB", "{:,.1f} ms", "{:,.0f} µs"
AS_RATIO = "{:.2f}\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class Finding:
    """One figure of a row, and the most that its target allows, if it has one."""

    label: str
    value: float
    form: str
    limit: float | None = None

    @property
    def is_met(self) -> bool | None:
        return None if self.limit is None else self.value <= self.limit


@dataclass(frozen=True)
class RowFindings:
    """All the figures of one row."""

    label: str
    findings: Sequence[Finding]


def as_lines(results: Mapping[str, RowFindings]) -> list[str]:
    table = [["Work", "Figure", "Despina", "Target", "Result"], ["---"] * 5]
    for row in results.values():
        for index, each in enumerate(row.findings):
            target = "" if each.limit is None else f"≤ {each.form.format(each.limit)}"
            verdict = {None: "", True: "met", False: "**missed**"}[each.is_met]
            table.append(["" if index else row.label, each.label, each.form.format(each.value), target, verdict])
    return [f"| {' | '.join(cells)} |" for cells in table]


def as_data(results: Mapping[str, RowFindings]) -> dict[str, Any]:
    return {
        name: {
            "label": row.label,
            "figures": {
                each.label: {"value": each.value, "limit": each.limit, "met": each.is_met} for each in row.findings
            },
        }
        for name, row in results.items()
    }
