"""The parts of /v1/responses that no small model brings out: reasoning, several calls, and long agent loops."""

import pytest

from despina.core.errors import invalid
from despina.frontends.openai.responses.events import ResponseBuilder
from despina.frontends.openai.responses.history import without_oldest
from tests.frameworks.llm.responses_checks import checked_events

ECHOED = {"model": "m", "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
USAGE = {"prompt_tokens": 9, "completion_tokens": 5, "total_tokens": 14, "prompt_tokens_details": {"cached_tokens": 8}}
DELTAS = [
    {"role": "assistant", "content": ""},
    {"reasoning_content": "Let me"},
    {"reasoning_content": " see.", "content": "One"},
    {"content": " moment."},
    {"tool_calls": [{"index": 0, "id": "c1", "function": {"name": "f", "arguments": '{"a":1}'}}]},
    {"tool_calls": [{"index": 1, "id": "c2", "function": {"name": "g", "arguments": "{}"}}]},
]


def builder_after(deltas):
    builder = ResponseBuilder(ECHOED)
    for delta in deltas:
        builder.add({"choices": [{"delta": delta, "finish_reason": None}]})
    return builder


@pytest.mark.parametrize(("reason", "status"), [("tool_calls", "completed"), ("length", "incomplete")])
def test_reasoning_text_and_calls_are_items_in_their_order(reason, status):
    builder = builder_after(DELTAS)
    builder.add({"choices": [{"delta": {}, "finish_reason": reason}]})
    builder.add({"choices": [], "usage": USAGE})
    builder.finish()
    response = checked_events(builder.take_events())[-1].response
    reasoning, message, *calls = response.output
    assert (reasoning.content[0].text, message.content[0].text) == ("Let me see.", "One moment.")
    assert [(each.call_id, each.name, each.arguments) for each in calls] == [("c1", "f", '{"a":1}'), ("c2", "g", "{}")]
    assert [each.status for each in [*response.output, response]] == ["completed"] * 4 + [status]
    assert response.usage.input_tokens_details.cached_tokens == 8


def test_a_text_has_the_log_probabilities_of_its_own_tokens_only():
    tokens = ["<think>", "Yes", "</think>", "\nYe", "s", "<tool_call>"]
    logprobs = [{"token": each, "logprob": -1.0, "bytes": [*each.encode()], "top_logprobs": []} for each in tokens]
    message = {"reasoning_content": "Yes", "content": "Yes", **DELTAS[-1]}
    builder = ResponseBuilder(ECHOED)
    builder.add({"choices": [{"message": message, "logprobs": {"content": logprobs}, "finish_reason": "tool_calls"}]})
    builder.finish()
    (part,) = checked_events(builder.take_events())[-1].response.output[1].content
    assert [each.token for each in part.logprobs] == ["\nYe", "s"]


@pytest.mark.parametrize("count", range(len(DELTAS) + 1))
def test_a_failure_at_any_point_is_valid(count):
    builder = builder_after(DELTAS[:count])
    builder.fail(invalid("no"))
    response = checked_events(builder.take_events())[-1].response
    assert (response.status, response.error.code) == ("failed", "invalid_prompt")


@pytest.mark.parametrize(
    "stages",
    [
        ["suatauatu", "suatu", "su", "su"],
        ["suauatattat", "suattat", "suat", "suat"],
        ["atuau", "uau", "u"],
        ["suasu", "ssu", "ssu"],
        ["satat", "sat", "sat"],
    ],
)
def test_truncation_keeps_the_task_and_each_call_with_its_outputs(stages):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    messages = [{"role": roles[letter], "content": "x" * 100} for letter in stages[0]]
    for stage in stages[1:]:
        messages = without_oldest(messages)
        assert "".join(each["role"][0] for each in messages) == stage
