"""Checks of /v1/responses against the openai package's own models, and against the order of OpenAI's events."""

import json
import re

import pydantic
from openai.types.responses import Response, ResponseStreamEvent

_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
_PART = r"content_part.added ({0}.delta )+({0}.done content_part.done output_item.done )"
_CALL = r"(function_call_arguments.delta )*(function_call_arguments.done output_item.done )"
_ITEM = f"output_item.added ({_PART.format('output_text')}|{_PART.format('reasoning_text')}|{_CALL})"
_ORDER = re.compile(rf"created in_progress ({_ITEM})*((completed|incomplete)|(\S+added |\S+delta )*error failed)")


def _unknown_members(value):
    if isinstance(value, pydantic.BaseModel):
        return [*(value.model_extra or ()), *_unknown_members([*vars(value).values()])]
    return [name for each in value for name in _unknown_members(each)] if isinstance(value, list) else []


def checked_response(members):
    response = Response.model_validate_json(json.dumps(members), strict=True)
    assert _unknown_members(response) == ["store"]  # which OpenAI sends too
    return response


def checked_events(all_members):
    """Returns the events as models, if they are valid, in order, and add up to the response in the last one."""
    events = [_EVENT.validate_json(json.dumps(each), strict=True) for each in all_members]
    assert set(_unknown_members(events)) == {"store"}
    assert [each.sequence_number for each in events] == list(range(len(events)))
    order = " ".join(each.type.removeprefix("response.") for each in events)
    assert _ORDER.fullmatch(order), order
    first, last = events[0].response, events[-1].response
    assert (first.id, first.status, first.output, events[-1].type) == (
        last.id,
        "in_progress",
        [],
        f"response.{last.status}",
    )
    assert len(last.output) == order.count("output_item.added")
    for index, item in enumerate(last.output):
        own = [each for each in events if getattr(each, "output_index", None) == index]
        assert {getattr(each, "item_id", None) or each.item.id for each in own} == {item.id}
        whole = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(getattr(each, "delta", "") for each in own) == whole
        if own[-1].type == "response.output_item.done":
            assert own[-1].item == item
    return events


def read_events(text):
    """Returns the checked events of a stream's body."""
    *blocks, rest = text.split("\n\n")
    pairs = [re.fullmatch(r"event: (\S+)\ndata: (.*)", each).groups() for each in blocks]
    events = checked_events([json.loads(data) for _, data in pairs])
    assert ([name for name, _ in pairs], rest) == ([each.type for each in events], "")
    return events
