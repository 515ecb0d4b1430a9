"""Puts a model's log-probabilities in OpenAI's two formats."""

import codecs
import json
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass
class _Step:
    """One generated token."""

    offset: int  # of the character that it begins in
    end: int  # of the characters that are whole with it
    entries: list[Json]  # as the model gave them, the chosen token's first


class ChoiceLogprobs:
    """The log-probabilities of one choice that have not been sent yet."""

    def __init__(self, top: int) -> None:
        self._top = top
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0
        self._steps: list[_Step] = []

    def add(self, text: bytes | str) -> None:
        """Adds the JSON of a model's output `logprobs`."""
        for step in json.loads(text) or ():
            entries = [*step.values()]
            data = _bytes_of(entries[0])
            if data and data[0] & 0xC0 != 0x80:  # it continues no character, so an unfinished one is broken
                self._length += len(self._decoder.decode(b"", True))
            offset = self._length
            self._length += len(self._decoder.decode(data))
            self._steps.append(_Step(offset, self._length, entries))

    def take_for_chat(self, sent: int | None, has_ended: bool) -> Json:
        """Returns those of the content's first `sent` characters, or all. So a stop string or stop token has none."""
        count = len(self._steps)
        if sent is not None and count and "bytes" in self._steps[0].entries[0]:
            count = sum(each.offset < sent and (has_ended or each.end <= sent) for each in self._steps)
            if count and (last := self._steps[count - 1]).end > sent:  # the stop string begins in it
                data = _bytes_of(last.entries[0]) + b" "
                starts = [at for at, byte in enumerate(data) if not at or byte & 0xC0 != 0x80]
                last.entries[0]["bytes"] = data[: starts[min(sent - last.offset, len(starts) - 1)]]
        steps, self._steps = self._steps[:count], self._steps[count:]
        return {"content": [self._chat_entry(each.entries[0]) | self._alternatives(each) for each in steps]}

    def take_for_completion(self) -> Json:
        steps, self._steps = self._steps, []
        return {
            "tokens": [_name_of(each.entries[0], "bytes:") for each in steps],
            "token_logprobs": [each.entries[0]["logprob"] for each in steps],
            "top_logprobs": [{_name_of(one, "bytes:"): one["logprob"] for one in each.entries[::-1]} for each in steps],
            "text_offset": [each.offset for each in steps],
        }

    def _alternatives(self, step: _Step) -> Json:
        likeliest = sorted(step.entries, key=lambda each: each["rank"])[: self._top]
        return {"top_logprobs": [*map(self._chat_entry, likeliest)]}

    @staticmethod
    def _chat_entry(entry: Json) -> Json:
        is_known = "bytes" in entry or "\ufffd" not in entry["decoded_token"]
        return {
            "token": _name_of(entry, ""),
            "logprob": entry["logprob"],
            "bytes": [*_bytes_of(entry)] if is_known else None,
        }


def _bytes_of(entry: Json) -> bytes:
    return bytes(entry["bytes"]) if "bytes" in entry else str(entry["decoded_token"]).encode()


def _name_of(entry: Json, prefix: str) -> str:
    """Returns a token's text or, for part of a character, `prefix` and its escaped bytes, as OpenAI does."""
    data = _bytes_of(entry)
    try:
        return data.decode() or str(entry["decoded_token"])
    except UnicodeDecodeError:
        return prefix + data.decode("ascii", "backslashreplace")
