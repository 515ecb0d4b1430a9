"""The answer on standard output: for people, or as JSON."""

from typing import Any

import msgspec

from despina.repository.layout import CONFIG_FILE
from despina.tools import terminal
from despina.tools.analyze.report import wording
from despina.tools.analyze.report.answer import AnalysisReport, Table
from despina.tools.analyze.report.search_tables import tried_values


def print_summary(answer: AnalysisReport) -> None:
    console, conclusion = terminal.console(), answer.conclusion

    def say(text: str = "", style: str = "") -> None:
        console.print(terminal.printable(text), style=style, soft_wrap=True)

    def tabulate(rows: Table, text_columns: int) -> None:
        if rows:
            table = terminal.table(*rows[0], text_columns=text_columns)
            for row in rows[1:]:
                table.add_row(*map(terminal.printable, row))
            say()
            console.print(table)

    say(conclusion.headline, "bold")
    say(conclusion.reason)
    for trial in answer.failed:
        if trial.failure and not trial.changes:
            say(f"\n{trial.alone or 'The default config'} {wording.format_failure(trial.failure)}")
            break
    tabulate(answer.comparison(), 1 + (len(answer.results.models) > 1))
    tabulate(answer.changes(), 2)
    tabulate(answer.sharing(), 1)
    if remarks := [*map(str, answer.fits), *answer.cautions(), *answer.never_varied()]:
        say("\n" + "\n".join(remarks))
    say(f"\n{answer.effort()}. The report is {answer.output.report}")
    if conclusion.changes:
        say(f"To use the configs: {answer.command_to_apply}")


def as_json(answer: AnalysisReport) -> dict[str, Any]:
    conclusion, paired = answer.conclusion, answer.conclusion.comparison
    gain = paired.gain if paired and conclusion.outcome == "gain" else None
    document = {
        "version": 1,
        "outcome": conclusion.outcome,
        "summary": f"{conclusion.headline} {conclusion.reason}",
        "changes": conclusion.changes,
        "gain": gain,
        "comparison": paired
        and {"changes": paired.changes, "verdict": paired.verdict, "rounds": paired.rounds, "gain": paired.gain},
        "varied": [
            {"models": knob.models, "setting": knob.name, "default": knob.default, "values": values}
            for knob, values in tried_values(answer.results, answer.space).items()
            if values
        ],
        "default": conclusion.default,
        "recommended": conclusion.recommended,
        "alone": answer.alone,
        "devices": [{**vars(fit), "fits": fit.fits} for fit in answer.fits],
        "failures": [
            {"changes": trial.changes, "kind": trial.failure.kind, "detail": trial.failure.detail}
            for trial in answer.failed
            if trial.failure
        ],
        "notes": [*answer.cautions(), *answer.never_varied(), *answer.space.notes],
        "seconds": answer.results.spent_seconds,
        "configs": {name: str(answer.output.configs / name / CONFIG_FILE) for name in answer.configs},
        "report": str(answer.output.report),
        "results": str(answer.output.results),
    }
    return dict(msgspec.to_builtins(document))
