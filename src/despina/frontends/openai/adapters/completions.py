"""Runs a call for completions on a model that takes only plain prompts."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from despina.core.errors import Code, ServingError, invalid, listing, quote
from despina.engine.chat.formats import TextFormat
from despina.engine.chat.setup import ChatSetup
from despina.engine.models.model import LoadedModel
from despina.frontends.openai.adapters.guided_calls import GuidedCall
from despina.frontends.openai.adapters.inputs import can_constrain, engine_inputs
from despina.frontends.openai.adapters.replies import ReplyReader, ReplyRules
from despina.frontends.openai.errors import BadParameter
from despina.frontends.openai.exchange import OpenAiRequests, Outputs
from despina.frontends.openai.prompts import CompletionCall
from despina.runtime.backends.llm.parameters import read_parameters
from despina.runtime.backends.llm.structured import AnswerFormat, read_answer_format

Json = dict[str, Any]
Responses = AsyncIterator[tuple[int, Outputs, bool]]
_Call = Callable[..., Awaitable[Any]]

_CHAT_TOKENS = 1024  # the engines need a limit, and do not tell the length of their context
_ANY_VOCABULARY = 2**31
# How vLLM and TensorRT-LLM refuse an overlong prompt, which their models pass on as an internal error.
_TOO_LONG = re.compile(
    r"[Pp]rompt (?:\(length |length \()(\d+)[^\n]{1,80}?(?:longer than the|exceeds?) max[a-z_ ]+\(?\d+\)?"
)


async def find_with_lora(exchange: OpenAiRequests, name: str) -> tuple[LoadedModel, str]:
    """Returns the model that a call names, and the LoRA adapter, if any, that follows --lora-separator in the name."""
    separator = exchange.engine.options.chat.lora_separator
    try:
        return await exchange.find(name), ""
    except ServingError as error:
        if error.code is not Code.NOT_FOUND or not separator or separator not in name:
            raise
    base, _, lora = name.rpartition(separator)
    model = await exchange.find(base)
    if lora not in (loras := model.chat.loras if model.chat else {}):
        known = "" if exchange.context.hides_models else f"; it has {listing(loras) or 'none'}"
        raise ServingError(Code.NOT_FOUND, f"model {quote(base)} has no LoRA adapter {quote(lora)}{known}")
    return model, lora


def run_call(exchange: OpenAiRequests, model: LoadedModel, call: CompletionCall, lora: str) -> Responses:
    """Runs a call on any model, and yields what `OpenAiRequests.run` does."""
    setup = model.chat
    if setup and (setup.format is not TextFormat.OWN or "messages" in call.prompts[0]):
        return _run_adapted(exchange, model, setup, call, lora)
    return exchange.run(model, call.bodies(model))


async def _run_adapted(
    exchange: OpenAiRequests, model: LoadedModel, setup: ChatSetup, call: CompletionCall, lora: str
) -> Responses:
    tokenizer, sampling = setup.tokenizer, {"max_tokens": _CHAT_TOKENS, **call.sampling}
    answer = read_answer_format({"structured_outputs": sampling.pop("structured_outputs", None)})
    sampling = read_parameters(sampling, _ANY_VOCABULARY, strict=True)  # an engine's own refusal would be a 500
    is_chat = "messages" in call.prompts[0]
    with tokenizer.session(is_chat) if tokenizer else contextlib.nullcontext() as session:
        chat: Json = {}
        parse = guided = None
        if tokenizer and is_chat:
            ask = functools.partial(tokenizer.call, session=session)
            prepare = functools.partial(ask, "prepare", chat=call.prompts[0], has_format=bool(answer))
            chat = await prepare()
            parse = functools.partial(_parse, ask, prepare) if chat.get("is_parsed") else None
            if chat["is_required"] or (chat["functions"] and answer):
                guided = _guide_call(model, chat, answer)
                answer = guided.format()
        prompts = [chat["prompt"]] if chat else [each["text_input"] for each in call.prompts]
        if setup.format is TextFormat.VLLM:
            sampling |= {"lora_name": lora} if lora else {}
            if chat.get("needs_special_tokens"):
                sampling |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
        stops = () if setup.format in (TextFormat.VLLM, TextFormat.OWN) else sampling.get("stop", ())
        rules = ReplyRules(tokenizer, sampling["max_tokens"], _repeats_text(model, setup), stops, guided, parse)
        readers = [ReplyReader(rules, at, prompts[at // call.copies]) for at in range(len(prompts) * call.copies)]
        adapted = dataclasses.replace(call, prompts=[{"text_input": each} for each in prompts], sampling=sampling)
        bodies = _bodies(model, setup.format, adapted, answer)
        try:
            async for number, outputs, is_last in exchange.run(model, bodies, setup.loras.get(lora, {})):
                if readers[number].has_stopped and not is_last:  # the engine has run past a stop string
                    exchange.cut_short(number)
                else:
                    yield number, await readers[number].read(outputs, is_last), is_last
        except ServingError as error:
            if found := _TOO_LONG.search(error.message):
                problem = f"the prompt has {found[1]} tokens, but the model's context has no room for them"
                raise invalid(f"{problem}; shorten it. The engine says: {found[0]}") from None
            raise


async def _parse(ask: _Call, prepare: _Call, choice: int, earlier: str, text: str, reason: str | None) -> Json:
    """Parses the `text` that follows `earlier` in a reply, even if the tokenizer's process has been replaced since."""
    parse = functools.partial(ask, "parse", choice=choice)
    parts: Json | None = None
    with contextlib.suppress(ServingError):
        parts = await parse(text=text, finish_reason=reason, begins=not earlier)
    if parts is None:
        await prepare()
        await parse(text=earlier, finish_reason=None, begins=True)
        parts = await parse(text=text, finish_reason=reason, begins=False)
    if parts is None:
        raise ServingError(Code.UNAVAILABLE, "the model's tokenizer keeps restarting; try again")
    return parts


def _guide_call(model: LoadedModel, chat: Json, answer: AnswerFormat | None) -> GuidedCall:
    if not can_constrain(model):
        problem = f"model {quote(model.name)} has no input for guided decoding, so a call cannot be required of it"
        raise BadParameter("tool_choice", f"{problem}; use 'auto'")
    return GuidedCall(chat["functions"], None if chat["is_required"] else answer)


def _repeats_text(model: LoadedModel, setup: ChatSetup) -> bool:
    accumulates = model.definition.config.parameters.get("accumulate_tokens", "").lower() in ("true", "yes", "1", "t")
    return setup.format is TextFormat.LLM_API or (setup.format is TextFormat.INFLIGHT_BATCHER and accumulates)


def _bodies(
    model: LoadedModel, format: TextFormat, call: CompletionCall, answer: AnswerFormat | None
) -> Iterator[Json]:
    """Yields the body of a `generate` request for each choice."""
    if format is TextFormat.OWN:
        sampling = json.loads(json.dumps(call.sampling))  # with lists in place of tuples
        sampling |= {"structured_outputs": json.dumps({answer.kind: answer.value})} if answer else {}
        yield from dataclasses.replace(call, sampling=sampling).bodies(model)
        return
    for prompt in call.prompts:
        for copy in range(call.copies):
            seed = {"seed": call.sampling["seed"] + copy} if "seed" in call.sampling else {}
            yield prompt | engine_inputs(model, format, call.sampling | seed, answer, call.streams)
