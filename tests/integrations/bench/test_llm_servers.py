"""The rows against llama.cpp and the release: their client, their checks and their report. llama.cpp never runs."""

import json
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest

from bench import report
from bench.errors import BenchError
from bench.figures import Figure
from bench.frameworks.llm import JOBS, numbered
from bench.llm_servers import workloads
from bench.llm_servers.agreement import Fp32Reference
from bench.llm_servers.client import Completion, complete, read_events
from bench.llm_servers.comparison import Weights, take_turns
from bench.rounds import BenchResults, run_rounds
from bench.rows import select_rows
from bench.serving.process import serving
from bench.serving.servers import despina


@pytest.fixture(scope="module")
def reference():
    return Fp32Reference()


@pytest.fixture(scope="module")
def answers(reference):
    """A completion and a chat's answer from a real server, in FP32."""
    chat = [{"role": "user", "content": "Describe a lighthouse in detail."}]
    with serving(despina(), [Weights.UNQUANTISED.model_folder()]) as running:
        return [complete(running.http_address, prompt, 8) for prompt in (JOBS[2][0], chat)]


def test_unquantised_answers_agree_fully(reference, answers):
    assert [reference.check("despina", [answer]) for answer in answers] == [100, 100]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text": " purple seven of of under"}, "agree with FP32"),
        ({"text": ""}, "0% of 0 tokens"),
        ({"prompt_tokens": 3}, "counted 3 tokens"),
    ],
)
def test_a_wrong_answer_gets_no_figure(reference, answers, change, message):
    with pytest.raises(BenchError, match=message):
        reference.check("despina", [replace(answers[0], **change)])


def test_a_role_alone_is_no_token_and_an_end_without_text_is_timed():
    usage = {"completion_tokens": 2, "prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 4}}
    events = [
        {"choices": [{"delta": {"role": "assistant", "content": None}}]},
        {"choices": [{"delta": {"content": "Hi"}}]},
        {"choices": [{"delta": {}, "finish_reason": "length"}]},
        {"choices": [], "usage": usage},
    ]
    answer = Completion(0)

    read_events([*(f"data: {json.dumps(event)}\n".encode() for event in events), b"\n", b"data: [DONE]\n"], answer)

    assert (answer.text, len(answer.times)) == ("Hi", 2)
    assert (answer.tokens, answer.prompt_tokens, answer.cached_tokens) == (2, 9, 4)


def test_no_two_prompts_start_alike():
    starts = [prompt.split()[0] for number in range(3) for prompt, _ in numbered(JOBS, number)]

    assert len(set(starts)) == 3 * len(JOBS)


@pytest.mark.parametrize("workload", [workloads.ONE_STREAM, workloads.MIXED, workloads.SECOND_TURN])
def test_a_new_prompt_that_a_cache_answered_gets_no_figure(monkeypatch, workload):
    monkeypatch.setattr(workloads, "complete", lambda *_: Completion(0, cached_tokens=30))

    with pytest.raises(BenchError, match="30 cached tokens"):
        workload.run("unused", 0)


def test_the_sides_swap_places_and_get_the_same_new_prompts_after_a_warm_up():
    calls = []

    def run(address, number):
        calls.append(f"{address}{number}")
        return {Figure.TOKENS: number}, [number]

    reference = SimpleNamespace(check=lambda _, answers: sum(answers))

    samples = take_turns(replace(workloads.ONE_STREAM, run=run), {"ours": "a", "theirs": "b"}, 2, count(5), reference)

    assert calls == ["a5", "b5", "b6", "a6", "a7", "b7"]
    assert samples["ours"] == samples["theirs"] == [{Figure.TOKENS: each, Figure.AGREEMENT: 13} for each in (6, 7)]


def test_without_llama_cpp_its_rows_name_the_command_and_install_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("PEERS_HOME", str(tmp_path))
    rows = select_rows(["llamacpp"])

    results = run_rounds(rows, [despina()], rounds=1, seconds=1)

    assert report.as_markdown(results, 1, 1).count("`scripts/peers/llama-server --install`") == len(rows)
    assert list(json.loads(report.as_json(results, 1, 1))["not_runnable"]) == [row.name for row in rows]
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "ours", "verdict"),
    [("stream", 95, "met"), ("mixed", 149, "**missed**"), ("chat", 100, "met"), ("chat", 101, "**missed**")],
)
def test_a_row_has_its_verdict_and_the_settings_when_llama_cpp_measures_100(name, ours, verdict):
    (row,) = select_rows([f"llamacpp-{name}"])
    samples = {"despina": [{row.figure: ours}], "llama.cpp": [{row.figure: 100}]}

    header, _, line = report.as_markdown(BenchResults({row: samples}, settings={row: "-np 1"}), 1, 1).splitlines()[:3]

    assert header.endswith("| llama.cpp | Despina / llama.cpp (range) | Target | Result | The peer's settings |")
    assert line.endswith(f"| {verdict} | -np 1 |")
