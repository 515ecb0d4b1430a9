"""The streaming client of the OpenAI API, with which every server is timed."""

import http.client
import json
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass

from bench.errors import BenchError
from bench.frameworks.llm import FOLDER, TIMEOUT_S, TimedText

Prompt = str | list[dict[str, str]]  # a text to complete, or a chat's messages


@dataclass
class Completion(TimedText):
    """A timed answer, with its prompt and the server's counts of the prompt's tokens."""

    prompt: Prompt = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0

    @property
    def ms_to_first_token(self) -> float:
        return (self.times[0] - self.asked_at) * 1e3


def complete(address: str, prompt: Prompt, tokens: int) -> Completion:
    """Streams a greedy answer of exactly `tokens` tokens. An error, or an answer of another length, fails."""
    path, member = ("/v1/completions", "prompt") if isinstance(prompt, str) else ("/v1/chat/completions", "messages")
    body = {"model": FOLDER.name, member: prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    text = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    answer = Completion(time.perf_counter(), prompt=prompt)
    with closing(http.client.HTTPConnection(address, timeout=TIMEOUT_S)) as connection:
        try:
            connection.request("POST", path, text, {"content-type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise BenchError(f"{path}: status {response.status}, {response.read()[:500]!r}")
            read_events(response, answer)
        except (OSError, http.client.HTTPException) as error:
            raise BenchError(f"{path}: {error!r}") from error
    if answer.tokens != tokens:
        raise BenchError(f"wrong answer: {answer.tokens} tokens in place of {tokens}, {answer.text!r}")
    return answer


def read_events(lines: Iterable[bytes], answer: Completion) -> None:
    """Adds a stream of server-sent events to `answer`, with the time of each piece of text and of the end."""
    for line in lines:
        if not line.startswith(b"data: {"):
            continue
        event = json.loads(line.removeprefix(b"data: "))
        if "error" in event:
            raise BenchError(f"the stream ended with {event['error']}")
        for choice in event["choices"]:
            # A chunk with only the role is no token. The last tokens may have no text, so the end counts too.
            piece = choice.get("text") or choice.get("delta", {}).get("content") or ""
            if piece or choice.get("finish_reason"):
                answer.times.append(time.perf_counter())
                answer.text += piece
        if usage := event.get("usage"):
            answer.tokens, answer.prompt_tokens = usage["completion_tokens"], usage["prompt_tokens"]
            answer.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
