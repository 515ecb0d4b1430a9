"""Builds a response, and the events that stream it, from a chat's reply."""

import itertools
import time
import uuid

from despina.core.errors import ServingError
from despina.frontends.openai.completions import Json
from despina.frontends.openai.errors import error_body

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}


class NamedEvent(dict[str, object]):
    """A server-sent event whose `type` is also its name. A stream of these ends without `[DONE]`."""


class ResponseBuilder:
    """Gathers a chat's chunks, or its whole reply, into output items. One item is open at a time.

    Nothing that an event holds changes afterwards, so events may be encoded later.
    """

    def __init__(self, echoed: Json) -> None:
        self.response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "previous_response_id", "usage")),
            "background": False,
            "store": False,
            "output": [],
            **echoed,
        }
        self._events: list[NamedEvent] = []
        self._event_count = 0
        self._output: list[Json] = []  # the items that are done
        self._item: Json | None = None  # the open one, as it was announced
        self._pieces: list[str] = []  # of its text or arguments
        self._logprobs: list[Json] = []  # of its text
        self._early_logprobs: list[Json] = []  # of tokens whose text has not come yet
        self._is_cut_short = False
        self._usage: Json | None = None
        self._emit("response.created", response=self.response)
        self._emit("response.in_progress", response=self.response)

    def take_events(self) -> list[NamedEvent]:
        """Returns the events since the last call."""
        events, self._events = self._events, []
        return events

    def add(self, chunk: Json) -> None:
        """Adds a chunk of the chat's stream, or its whole reply."""
        self._usage = chunk.get("usage") or self._usage
        for choice in chunk["choices"]:
            delta = choice.get("delta") or choice.get("message") or {}
            self._is_cut_short |= choice["finish_reason"] == "length"
            self._early_logprobs += (choice.get("logprobs") or {}).get("content") or ()
            if reasoning := delta.get("reasoning_content"):
                self._add_reasoning(reasoning)
            if text := delta.get("content"):
                self._add_text(text)
            for call in delta.get("tool_calls") or ():
                self._add_call(call)
            if reasoning or delta.get("tool_calls"):
                self._early_logprobs = []

    def finish(self) -> None:
        """Ends the response, as completed or as incomplete."""
        kinds = {each["type"] for each in (*self._output, self._item) if each}
        if not kinds or (kinds == {"reasoning"} and not self._is_cut_short):
            self._add_text("")  # an empty answer is still a message: an agent would ask again without one
        self._logprobs += self._early_logprobs
        status = "incomplete" if self._is_cut_short else "completed"
        self._close_item(status)
        if self._is_cut_short:
            self._end(status, incomplete_details={"reason": "max_output_tokens"})
        else:
            self._end(status, completed_at=int(time.time()))

    def fail(self, error: ServingError) -> None:
        """Ends the response as failed, with what it has so far."""
        details: Json = error_body(error)["error"]  # type: ignore[assignment]
        code = "server_error" if details["type"] == "server_error" else "invalid_prompt"
        self._emit("error", code=details["code"] or code, message=error.message, param=details["param"])
        if self._item is not None:  # with no events that call it done, on which a client would parse or run it
            self._output.append(self._whole_item(self._item, "incomplete"))
        self._end("failed", error={"code": code, "message": error.message})

    def _add_reasoning(self, text: str) -> None:
        if self._item is None or self._item["type"] != "reasoning":
            self._open_item("reasoning", summary=[], content=[])
            self._emit_for_part("response.content_part.added", part={"type": "reasoning_text", "text": ""})
        self._pieces.append(text)
        self._emit_for_part("response.reasoning_text.delta", delta=text)

    def _add_text(self, text: str) -> None:
        if self._item is None or self._item["type"] != "message":
            self._open_item("message", role="assistant", content=[])
            self._emit_for_part("response.content_part.added", part=_output_text("", []))
        logprobs, self._early_logprobs = self._early_logprobs, []
        self._pieces.append(text)
        self._logprobs += logprobs
        self._emit_for_part("response.output_text.delta", delta=text, logprobs=[*map(_without_bytes, logprobs)])

    def _add_call(self, call: Json) -> None:
        """Adds a call, which a chat gives only once it is whole."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        self._open_item("function_call", call_id=call["id"], name=name, arguments="")
        self._pieces.append(arguments)
        self._emit_for_item("response.function_call_arguments.delta", delta=arguments)
        self._close_item("completed")

    def _open_item(self, kind: str, **members: object) -> None:
        self._close_item("completed")
        self._item = {"id": _new_id(_ID_PREFIXES[kind]), "type": kind, "status": "in_progress", **members}
        self._emit("response.output_item.added", output_index=len(self._output), item=self._item)

    def _close_item(self, status: str) -> None:
        if self._item is None:
            return
        item = self._whole_item(self._item, status)
        if item["type"] == "function_call":
            self._emit_for_item("response.function_call_arguments.done", arguments=item["arguments"])
        else:
            (part,) = item["content"]
            logprobs = {"logprobs": [*map(_without_bytes, part["logprobs"])]} if "logprobs" in part else {}
            self._emit_for_part(f"response.{part['type']}.done", text=part["text"], **logprobs)
            self._emit_for_part("response.content_part.done", part=part)
        self._emit("response.output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._item, self._pieces, self._logprobs = None, [], []

    def _whole_item(self, item: Json, status: str) -> Json:
        """Returns the open item with all that has come of it."""
        text = "".join(self._pieces)
        if item["type"] == "function_call":
            return item | {"status": status, "arguments": text}
        is_message = item["type"] == "message"
        part = _output_text(text, self._logprobs) if is_message else {"type": "reasoning_text", "text": text}
        return item | {"status": status, "content": [part]}

    def _end(self, status: str, **members: object) -> None:
        usage = self._usage and _usage(self._usage)
        self.response = self.response | {"status": status, "output": self._output, "usage": usage, **members}
        self._emit(f"response.{status}", response=self.response)

    def _emit_for_part(self, kind: str, **members: object) -> None:
        self._emit_for_item(kind, content_index=0, **members)

    def _emit_for_item(self, kind: str, **members: object) -> None:
        assert self._item
        self._emit(kind, item_id=self._item["id"], output_index=len(self._output), **members)

    def _emit(self, kind: str, **members: object) -> None:
        self._events.append(NamedEvent(type=kind, sequence_number=self._event_count, **members))
        self._event_count += 1


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _output_text(text: str, logprobs: list[Json]) -> Json:
    own = _spelling(text, [*map(_with_bytes, logprobs)])
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": own}


def _spelling(text: str, logprobs: list[Json]) -> list[Json]:
    """Returns the log-probabilities of the tokens that spell `text`. A chat's also cover its reasoning and calls."""
    data, tokens = text.encode(), [bytes(each["bytes"]) for each in logprobs]
    start = b"".join(tokens).rfind(data)
    if start < 0:  # some tokens are not UTF-8, or their bytes are unknown
        return logprobs
    spans = itertools.pairwise(itertools.accumulate(map(len, tokens), initial=0))
    return [each for each, (at, end) in zip(logprobs, spans, strict=True) if start < end and at < start + len(data)]


def _with_bytes(entry: Json) -> Json:
    """Returns a chat's log-probability as a part has it, where `bytes` cannot be null."""
    others = {"top_logprobs": [*map(_with_bytes, entry["top_logprobs"])]} if "top_logprobs" in entry else {}
    return entry | {"bytes": entry["bytes"] or [], **others}


def _without_bytes(entry: Json) -> Json:
    """Returns a chat's log-probability as an event has it."""
    others = {"top_logprobs": [*map(_without_bytes, entry["top_logprobs"])]} if "top_logprobs" in entry else {}
    return {"token": entry["token"], "logprob": entry["logprob"], **others}


def _usage(chat: Json) -> Json:
    cached = (chat.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    # Clients require the other two details, which no model counts.
    return {
        "input_tokens": chat["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": chat["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": chat["total_tokens"],
    }
