"""The terminal, the page and the JSON tell one story of made-up trials, and of those that a release stored."""

import html
import re
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from despina.tools.analyze.conclusion import conclude
from despina.tools.analyze.records import (
    AnalysisResults,
    ConfigTrial,
    Limits,
    ModelFigures,
    TrialFailure,
    TrialMeasurement,
)
from despina.tools.analyze.report import page, summary
from despina.tools.analyze.report.answer import AnalysisReport
from despina.tools.analyze.search.space import build_space

ONNX = {
    "backend": "onnxruntime",
    "max_batch_size": 32,
    "instance_group": [{"kind": "KIND_CPU", "count": 1, "passive": False}],
}
RIVAL, OTHER = {"m": {"instances": 2}}, {"m": {"batch_size": 16}}
OUTPUT = SimpleNamespace(**{name: Path(name) for name in ("configs", "report", "results")})


def trial(purpose, changes, throughput, **more):
    measured = TrialMeasurement({"m": ModelFigures(4, throughput, 10, 20, 200)}, 1 << 28)
    return ConfigTrial(purpose, changes, [measured], **more)


def turns(rival, throughputs):
    """Returns rounds in which the default does 100 a second."""
    sides = [side for each in throughputs for side in (({}, 100), (rival, each))]
    return [trial("confirm", *side, rival=rival) for side in sides]


@pytest.fixture
def show(capsys, monkeypatch):
    monkeypatch.setattr(page, "_draw_charts", lambda answer: [])

    def show(*trials, results=None):
        if not results:  # the default comes last in the search
            searched = [trial("search", *each) for each in (({}, 95), (RIVAL, 140), (OTHER, 101))]
            setting = {"the machine": "x86_64", "--protocol": "http"}
            results = AnalysisResults(setting=setting, repository="", models=["m"], limits=Limits(), cpus=8, devices=[])
            results.served, results.trials = {"m": ONNX}, [*searched, *trials]
        space = build_space(results.served_configs(), [], results.cpus, results.rows)
        texts = dict.fromkeys(results.models, "")
        answer = AnalysisReport(results, space, conclude(results, space), {}, [], texts, texts, OUTPUT)
        summary.print_summary(answer)
        document = html.unescape(page.render(answer))
        tables = {
            name: [re.findall("<td.*?>(.*?)</td>", row) for row in re.findall("<tr.*", body)[1:]]
            for name, body in re.findall(r'<table id="(\w+)">(.*?)</table>', document, re.DOTALL)
        }
        json = summary.as_json(answer)
        forms = capsys.readouterr().out, document, " ".join([json["summary"], *json["notes"]])
        return SimpleNamespace(json=json, says=lambda words: [words in each for each in forms] == [True] * 3, **tables)

    return show


def test_a_wide_interval_is_called_inconclusive_and_the_default_heads_the_table(show):
    shown = show(*turns(RIVAL, [67.3, 81.1, 97.7]))
    assert (shown.json["outcome"], shown.json["comparison"]["verdict"]) == ("unconfirmed", "inconclusive")
    for words in ("is inconclusive", "-49% to +29%", "too noisy to tell", "larger --time-budget", "longer --window"):
        assert shown.says(words), words
    assert [(row[0], row[2]) for row in shown.comparison] == [
        ("default (recommended)", "100/s"),
        ("rival (inconclusive)", "81.1/s"),
    ]
    assert [(*row[:3], row[4]) for row in shown.configs] == [
        ("the default config", "recommended", "3 turns", "100/s"),
        ("m: instances 2", "inconclusive: -49% to +29%", "3 turns", "81.1/s"),
        ("m: batch size 16", "not confirmed in turns", "1 trial", "101/s"),
    ]


@pytest.mark.parametrize(
    ("throughputs", "outcome", "verdict", "words"),
    [
        ([60, 170] * 6, "unconfirmed", "inconclusive", "which is faster. For firmer figures"),  # no more turns to take
        ([90, 130, 170], "unconfirmed", "inconclusive", "larger --time-budget"),
        ([79, 80, 81], "no_gain", "slower", "it was slower"),
        ([98, 99, 101], "no_gain", "about the same", "no gain held"),
        ([101.9, 102, 102.1], "no_gain", "about the same", "too small to be worth a change"),
        ([149, 150, 151], "gain", "faster", "50% more throughput"),
        ([150, 200, 250], "gain", "faster", "the size of the gain is uncertain"),
    ],
)
def test_the_words_follow_the_interval(show, throughputs, outcome, verdict, words):
    shown = show(*turns(RIVAL, throughputs))
    assert (shown.json["outcome"], shown.json["comparison"]["verdict"]) == (outcome, verdict) and shown.says(words)
    assert shown.configs[0][:2] == ["m: instances 2" if outcome == "gain" else "the default config", "recommended"]


def test_a_rival_that_crashed_in_its_turns_hides_no_open_question(show):
    crash = ConfigTrial("confirm", RIVAL, [], TrialFailure("crash", "gone"), rival=RIVAL)
    shown = show(*turns(RIVAL, [149, 150, 151]), crash, *turns(OTHER, [70, 100, 130]))
    assert (shown.json["outcome"], shown.json["comparison"]["changes"]) == ("unconfirmed", OTHER)
    assert shown.configs[-1][:2] == ["m: instances 2", "crashed"]


def test_a_lead_in_the_search_that_took_no_turns_is_not_denied(show):
    shown = show(*turns(OTHER, [79, 80, 81]))
    assert shown.json["outcome"] == "unconfirmed" and shown.says("m: instances 2 looked 42% faster")


def test_only_the_values_that_ran_are_listed(show):
    shown = show(*turns(RIVAL, [149, 150, 151]))
    assert shown.ranges == [["m", "batch size", "1", "16"], ["m", "instances", "1", "2"]]
    assert [(each["setting"], each["values"]) for each in shown.json["varied"]] == [
        ("batch_size", [16]),
        ("instances", [2]),
    ]
    assert shown.says("never varied, so the result says nothing about them: m: queue delay, threads.")


def test_the_results_of_a_release(show):
    stored = Path(__file__).with_name("results-0.1.0.json")
    shown = show(results=msgspec.json.decode(stored.read_bytes(), type=AnalysisResults))
    assert shown.says("2.0 times the throughput") and shown.configs[0][1:3] == ["recommended", "5 turns"]
