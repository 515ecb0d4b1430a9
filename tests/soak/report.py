"""The tables at the end of a run."""

from tests.soak.ledger import OUTCOMES
from tests.soak.resources import limit
from tests.soak.traffic import GIVING_UP, TRAFFIC


def _table(head, rows):
    cells = [[cell if isinstance(cell, str) else f"{round(cell, 1):,.10g}" for cell in row] for row in (head, *rows)]
    return "\n".join(f"{name:<34}" + "".join(f"{cell:>11}" for cell in rest) for name, *rest in cells)


def report(soak):
    ledger = soak.ledger
    requests = [[kind, *(ledger.by_kind[kind][each] for each in OUTCOMES)] for kind in (*TRAFFIC, *GIVING_UP)]
    parts = [
        _table(["Requests", *OUTCOMES], [*requests, ["all", *map(ledger.total, OUTCOMES)]]),
        _table(["Faults", "count"], sorted(ledger.faults.items())),
    ]
    if soak.unloaded:
        rows = [
            [name, first.value, soak.after[name].value, limit(first, soak.after[name]), soak.unloaded[name].value]
            for name, first in soak.before.items()
        ]
        parts.append(_table(["At rest", "warmed up", "at the end", "limit", "unloaded"], rows))
    parts.append("\n".join([f"{len(ledger.violations)} violations", *ledger.violations]))
    return "\n\n".join(parts)
