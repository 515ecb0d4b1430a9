"""POST /v1/completions and /v1/chat/completions."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from despina.engine.background import convert_in_thread_if_large
from despina.frontends.openai.adapters.completions import find_with_lora, run_call
from despina.frontends.openai.body import OpenAiBody
from despina.frontends.openai.choices import Choice
from despina.frontends.openai.exchange import OpenAiRequests
from despina.frontends.openai.prompts import read_call

Json = dict[str, Any]


async def complete(is_chat: bool, exchange: OpenAiRequests, body: OpenAiBody) -> Json | AsyncIterator[Json]:
    """Answers a call for completions, with the whole reply or, if it streams, an iterator of its chunks."""
    name = body.require("model", str)
    model, lora = await find_with_lora(exchange, name)
    arguments = body, model, is_chat, exchange.engine.options.chat.default_max_tokens
    call = await convert_in_thread_if_large(body.size, read_call, *arguments)
    echoes = [prompt["text_input"] if call.echoes else "" for prompt in call.prompts for _ in range(call.copies)]
    choices = [Choice(index, echo, call.logprobs, is_chat) for index, echo in enumerate(echoes)]
    common = {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": "chat.completion" + ".chunk" * call.streams if is_chat else "text_completion",
        "created": int(time.time()),
        "model": name,
    }
    responses = run_call(exchange, model, call, lora)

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
                usage = {"usage": _usage([choices[number]], 1)} if call.streams_running_usage else {}
                yield {**head, "choices": [piece], **usage}
        if call.streams_usage:
            yield {**common, "choices": [], "usage": _usage(choices, call.copies)}

    if call.streams:
        return chunks()
    async for number, outputs, is_last in responses:
        choices[number].add(outputs, is_last)
    return {**common, "choices": [choice.take("message") for choice in choices], "usage": _usage(choices, call.copies)}


def _usage(choices: list[Choice], copies: int) -> Json | None:
    """Returns the token counts, or None if the model gives none. A prompt counts once, however many choices it has."""
    if any(choice.prompt_tokens is None for choice in choices):
        return None
    prompt = sum(each.prompt_tokens or 0 for each in choices[::copies])
    completion = sum(each.tokens for each in choices)
    usage: Json = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    if choices[0].cached_tokens is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": sum(each.cached_tokens or 0 for each in choices[::copies])}
    return usage
