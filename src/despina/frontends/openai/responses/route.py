"""Answers a call to /v1/responses by running it as a chat."""

import re
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from despina.core.errors import ServingError, quote
from despina.engine.background import convert_in_thread_if_large
from despina.frontends.openai.body import OpenAiBody
from despina.frontends.openai.completions import Json, complete
from despina.frontends.openai.errors import BadParameter, error_body
from despina.frontends.openai.exchange import OpenAiRequests
from despina.frontends.openai.responses.events import ResponseBuilder
from despina.frontends.openai.responses.history import without_oldest
from despina.frontends.openai.responses.request import OWN_NAMES, SEND_HISTORY, ResponseCall, read_call
from despina.transport.http1.parsing import HttpError

_CHAT_NAME = re.compile(r"\b(max_tokens|response_format|reasoning_effort)\b")  # those that a chat's errors mention


async def respond(exchange: OpenAiRequests, body: OpenAiBody) -> Json | AsyncIterator[Json]:
    """Answers a call, with the whole response or, if it streams, an iterator of its events."""
    call = await convert_in_thread_if_large(body.size, read_call, body)
    builder = ResponseBuilder(call.echoed)
    first, rest = await _start_chat(exchange, call, body.size)
    builder.add(first)
    if rest is not None:
        return _events(builder, rest)
    builder.finish()
    return builder.response


def not_stored_error(path: str) -> HttpError:
    """Returns the refusal for a path below /v1/responses, where OpenAI keeps its stored responses."""
    problem = f"Not Found: {quote(path)}; this server stores nothing, and has only POST /v1/responses"
    return HttpError(404, f"{problem}; keep each response in your program, and {SEND_HISTORY}")


async def _start_chat(
    exchange: OpenAiRequests, call: ResponseCall, size: int
) -> tuple[Json, AsyncIterator[Json] | None]:
    """Returns the chat's whole reply, or its first chunk and the rest. An error until then keeps its HTTP status."""
    messages = call.messages
    while True:
        try:
            reply = await complete(True, exchange, await convert_in_thread_if_large(size, _chat_body, call, messages))
            return (reply, None) if isinstance(reply, dict) else (await anext(reply), reply)
        except ServingError as error:
            may_truncate = call.echoed["truncation"] == "auto" and _is_too_long(error)
            shorter = await convert_in_thread_if_large(size, without_oldest, messages) if may_truncate else messages
            if len(shorter) == len(messages):
                raise _in_own_terms(error) from None
        messages = shorter
        await exchange.drain()


async def _events(builder: ResponseBuilder, chunks: AsyncIterator[Json]) -> AsyncIterator[Json]:
    for event in builder.take_events():
        yield event
    try:
        async for chunk in chunks:
            builder.add(chunk)
            for event in builder.take_events():
                yield event
        builder.finish()
    except ServingError as error:
        builder.fail(_in_own_terms(error))
    for event in builder.take_events():
        yield event


def _chat_body(call: ResponseCall, messages: list[Json]) -> OpenAiBody:
    return OpenAiBody(msgspec.json.encode(call.chat | {"messages": messages}))


def _is_too_long(error: ServingError) -> bool:
    details: Any = error_body(error)["error"]
    return bool(details["code"] == "context_length_exceeded")


def _in_own_terms(error: ServingError) -> ServingError:
    """Renames the chat's parameters in an error to this route's."""
    error.message = _CHAT_NAME.sub(lambda found: OWN_NAMES[found[1]], error.message)
    if isinstance(error, BadParameter):
        error.name = OWN_NAMES.get(error.name, error.name)
    return BadParameter("input", error.message) if _is_too_long(error) else error
