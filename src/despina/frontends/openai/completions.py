"""POST /v1/completions and /v1/chat/completions."""

import codecs
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from despina.engine.background import INLINE_BYTES, convert_in_thread
from despina.frontends.openai.body import OpenAiBody
from despina.frontends.openai.exchange import OpenAiRequests, Outputs
from despina.frontends.openai.prompts import CompletionCall, read_call

Json = dict[str, Any]
TokenLogprobs = list[Json]  # a token's log-probabilities as the model gave them, the chosen one's first


class _Choice:
    """One choice of a completion. Gathers its text, log-probabilities and token counts from the model's responses."""

    def __init__(self, index: int, echo: str, call: CompletionCall, is_chat: bool) -> None:
        self._index, self._is_chat, self._top = index, is_chat, call.logprobs
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode  # a model may split a character
        self._pieces = [echo]
        self._steps: list[TokenLogprobs] = []
        self._offset = 0
        self._reason = "stop"
        self._has_ended = False
        self.prompt_tokens: int | None = None
        self.tokens = 0

    @property
    def has_update(self) -> bool:
        return any(self._pieces) or self._has_ended

    def add(self, outputs: Outputs, is_last: bool) -> None:
        """Adds one of the model's responses."""
        values = {name: array.ravel().tolist() for name, array in outputs.items()}
        self._pieces.append(self._decode(b"".join(map(_as_bytes, values.get("text_output", ()))), is_last))
        self._reason = "length" if b"length" in values.get("finish_reason", ()) else self._reason
        self._has_ended = is_last
        self.tokens += sum(map(int, values.get("num_output_tokens", ())))
        self.prompt_tokens = next(map(int, values.get("num_input_tokens", ())), self.prompt_tokens)
        for text in values.get("logprobs", ()) if self._top is not None else ():
            self._steps += [[*step.values()] for step in json.loads(text) or ()]

    def take(self, member: str) -> Json:
        """Returns what came since the last call, as a choice. A chat's text goes in `member`: "message" or "delta"."""
        text, self._pieces = "".join(self._pieces), []
        steps, self._steps = self._steps, []
        logprobs = None if self._top is None else self._chat_logprobs(steps) if self._is_chat else self._logprobs(steps)
        message = {"role": "assistant", "content": text} if member == "message" else {"content": text}
        reason = self._reason if self._has_ended else None
        content = {member: message} if self._is_chat else {"text": text}
        return {"index": self._index, **content, "logprobs": logprobs, "finish_reason": reason}

    def _chat_logprobs(self, steps: list[TokenLogprobs]) -> Json:
        """Returns log-probabilities in the format of /v1/chat/completions."""

        def entry(each: Json) -> Json:
            token = each["decoded_token"]
            encoded = None if "\ufffd" in token else [*token.encode()]
            return {"token": token, "logprob": each["logprob"], "bytes": encoded}

        def likeliest(step: TokenLogprobs) -> list[Json]:
            return [*map(entry, sorted(step, key=lambda each: each["rank"])[: self._top])]

        return {"content": [entry(step[0]) | {"top_logprobs": likeliest(step)} for step in steps]}

    def _logprobs(self, steps: list[TokenLogprobs]) -> Json:
        """Returns log-probabilities in the format of /v1/completions."""
        offsets = []
        for step in steps:
            offsets.append(self._offset)
            self._offset += len(step[0]["decoded_token"])
        return {
            "tokens": [step[0]["decoded_token"] for step in steps],
            "token_logprobs": [step[0]["logprob"] for step in steps],
            "top_logprobs": [{each["decoded_token"]: each["logprob"] for each in reversed(step)} for step in steps],
            "text_offset": offsets,
        }


def _as_bytes(value: object) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode()


async def complete(is_chat: bool, exchange: OpenAiRequests, body: OpenAiBody) -> Json | AsyncIterator[Json]:
    """Answers a call for completions, with the whole reply or, if it streams, an iterator of its chunks."""
    name = body.require("model", str)
    model = await exchange.find(name)
    arguments = body, model, is_chat
    call = (
        await convert_in_thread(body.size, read_call, *arguments) if body.size > INLINE_BYTES else read_call(*arguments)
    )
    echoes = [prompt["text_input"] if call.echoes else "" for prompt in call.prompts for _ in range(call.copies)]
    choices = [_Choice(index, echo, call, is_chat) for index, echo in enumerate(echoes)]
    common = {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": "chat.completion" + ".chunk" * call.streams if is_chat else "text_completion",
        "created": int(time.time()),
        "model": name,
    }
    responses = exchange.run(model, call.bodies(model))

    async def chunks() -> AsyncIterator[Json]:
        begun: set[int] = set()
        head = common | ({"usage": None} if call.streams_usage else {})
        async for number, outputs, is_last in responses:
            choices[number].add(outputs, is_last)
            if choices[number].has_update:
                piece = choices[number].take("delta")
                if is_chat and number not in begun:
                    piece["delta"]["role"] = "assistant"
                begun.add(number)
                yield {**head, "choices": [piece]}
        if call.streams_usage:
            yield {**common, "choices": [], "usage": _usage(choices, call)}

    if call.streams:
        return chunks()
    async for number, outputs, is_last in responses:
        choices[number].add(outputs, is_last)
    return {**common, "choices": [choice.take("message") for choice in choices], "usage": _usage(choices, call)}


def _usage(choices: list[_Choice], call: CompletionCall) -> Json | None:
    """Returns the token counts, or None if the model gives none. A prompt counts once, however many choices it has."""
    if any(choice.prompt_tokens is None for choice in choices):
        return None
    prompt = sum(each.prompt_tokens or 0 for each in choices[:: call.copies])
    completion = sum(each.tokens for each in choices)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
