"""One choice of a completion, put together from a model's responses."""

import codecs
import json
import uuid
from typing import Any

from despina.frontends.openai.exchange import Outputs
from despina.frontends.openai.logprobs import ChoiceLogprobs

Json = dict[str, Any]


class Choice:
    """Gathers one choice's text, reasoning, tool calls, log-probabilities and token counts."""

    def __init__(self, index: int, echo: str, top_logprobs: int | None, is_chat: bool) -> None:
        self._index, self._is_chat = index, is_chat
        self._logprobs = None if top_logprobs is None else ChoiceLogprobs(top_logprobs)
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode  # a model may split a character
        self._pieces = [echo]
        self._reasoning = ""
        self._calls: list[Json] = []
        self._call_count = self._length = 0
        self._reason = "stop"
        self._has_ended = False
        self._is_all_content = True
        self.prompt_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.tokens = 0

    @property
    def has_update(self) -> bool:
        return bool(any(self._pieces) or self._reasoning or self._calls or self._has_ended)

    def add(self, outputs: Outputs, is_last: bool) -> None:
        """Adds one of the model's responses."""
        values = {name: array.ravel().tolist() for name, array in outputs.items()}
        self._pieces.append(self._decode(b"".join(map(_as_bytes, values.get("text_output", ()))), is_last))
        self._reasoning += b"".join(map(_as_bytes, values.get("reasoning", ()))).decode(errors="replace")
        for text in values.get("tool_calls", ()):
            for call in json.loads(text):
                self._calls.append({"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call})
        self._is_all_content &= not (self._reasoning or self._calls)
        self._reason = "length" if b"length" in values.get("finish_reason", ()) else self._reason
        self._has_ended = is_last
        self.tokens += sum(map(int, values.get("num_output_tokens", ())))
        self.prompt_tokens = next(map(int, values.get("num_input_tokens", ())), self.prompt_tokens)
        self.cached_tokens = next(map(int, values.get("num_cached_tokens", ())), self.cached_tokens)
        if self._logprobs:
            for text in values.get("logprobs", ()):
                self._logprobs.add(text)

    def take(self, member: str) -> Json:
        """Returns what came since the last call, as a choice. A chat's text goes in `member`: "message" or "delta"."""
        text, self._pieces = "".join(self._pieces), []
        self._length += len(text)
        content = {member: self._take_message(text, member == "delta")} if self._is_chat else {"text": text}
        logprobs = None
        if self._logprobs and self._is_chat:
            logprobs = self._logprobs.take_for_chat(self._length if self._is_all_content else None, self._has_ended)
        elif self._logprobs:
            logprobs = self._logprobs.take_for_completion()
        reason = "tool_calls" if self._call_count and self._reason == "stop" else self._reason
        return {
            "index": self._index,
            **content,
            "logprobs": logprobs,
            "finish_reason": reason if self._has_ended else None,
        }

    def _take_message(self, text: str, is_delta: bool) -> Json:
        message: Json = {} if is_delta else {"role": "assistant"}
        message["content"] = text or (None if self._calls or self._call_count else "")
        if self._reasoning:  # under vLLM's present name, and the earlier one that many clients read
            message["reasoning"] = message["reasoning_content"] = self._reasoning
        if self._calls:
            numbered = enumerate(self._calls, self._call_count)
            message["tool_calls"] = [{"index": at, **call} for at, call in numbered] if is_delta else self._calls
        self._call_count += len(self._calls)
        self._reasoning, self._calls = "", []
        return message


def _as_bytes(value: object) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode()
