"""Reads a call for completions, and puts it in the terms of the model's inputs."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from despina.core.errors import quote
from despina.engine.models.model import LoadedModel
from despina.frontends.openai.adapters.inputs import can_constrain, served_inputs
from despina.frontends.openai.body import OpenAiBody
from despina.frontends.openai.chats import read_chat, read_format
from despina.frontends.openai.errors import BadParameter
from despina.repository.backends.known import LLM

_MAX_CHOICES = 128
_MAX_LOGPROBS = 20
_COMPLETION_TOKENS = 16
SAMPLING = (  # OpenAI's, and then vLLM's
    *("temperature", "top_p", "stop", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("top_k", "min_p", "repetition_penalty", "min_tokens", "ignore_eos", "stop_token_ids"),
)
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "store": (False,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}
_WANTED_OUTPUTS = ("finish_reason", "num_input_tokens", "num_output_tokens", "num_cached_tokens", "reasoning")
_STREAM_OPTIONS = ("include_usage", "continuous_usage_stats")


@dataclass(frozen=True)
class CompletionCall:
    """What a call for completions asks for: its prompts, its sampling parameters and the form of its reply."""

    prompts: list[dict[str, Any]]  # each is {the input's name: its value}
    copies: int  # choices for each prompt
    sampling: dict[str, Any]
    streams: bool
    streams_usage: bool
    streams_running_usage: bool
    echoes: bool

    @property
    def logprobs(self) -> int | None:
        return self.sampling.get("logprobs")

    def bodies(self, model: LoadedModel) -> Iterator[dict[str, Any]]:
        """Yields the body of a `generate` request for each choice."""
        inputs = model.signature.inputs
        switches = {f"return_{name}": True for name in _WANTED_OUTPUTS + ("logprobs",) * (self.logprobs is not None)}
        switches |= {"stream": self.streams, "exclude_input_in_output": True}
        for prompt in self.prompts:
            for copy in range(self.copies):
                seed = {"seed": self.sampling["seed"] + copy} if "seed" in self.sampling else {}
                sampling = _sampling_members(self.sampling | seed, inputs)
                yield {**sampling, **{name: on for name, on in switches.items() if name in inputs}, **prompt}


def read_call(body: OpenAiBody, model: LoadedModel, is_chat: bool, default_limit: int) -> CompletionCall:
    """Reads a call's parameters, and checks them against the model. Raises BadParameter."""
    sampling = {name: value for name in SAMPLING if (value := body.take(name)) is not None}
    if (seed := body.take("seed", int)) is not None:
        sampling["seed"] = seed
    limit = body.take_int("max_tokens", 1, 2**31 - 1) or default_limit or None
    if is_chat:
        limit = body.take_int("max_completion_tokens", 1, 2**31 - 1) or limit
        prompts = [read_chat(body, served_inputs(model))]
        logprobs = _chat_logprobs(body)
    else:
        limit = limit or _COMPLETION_TOKENS
        prompts = _read_prompts(body.require("prompt", str, list))
        logprobs = body.take_int("logprobs", 0, _MAX_LOGPROBS)
    sampling |= {"logprobs": logprobs} if logprobs is not None else {}
    if answer_format := read_format(body):
        if not can_constrain(model):
            problem = f"the parameter {quote(answer_format[0])} is not supported by model {quote(model.name)}"
            raise BadParameter(answer_format[0], f"{problem}, which has no input 'sampling_parameters'; leave it out")
        sampling["structured_outputs"] = json.dumps(answer_format[1])  # as text, as Triton's vLLM backend takes it
    if (salt := body.take("cache_salt", str)) is not None:
        sampling["cache_salt"] = salt
    streams_usage, streams_running_usage = _stream_options(body)
    if model.definition.config.backend == LLM:  # which would otherwise be greedy, and have a limit of its own
        sampling |= {"do_sample": True, "max_tokens": limit}
    elif limit:
        sampling["max_tokens"] = limit
    call = CompletionCall(
        prompts,
        body.take_int("n", 1, _MAX_CHOICES) or 1,
        sampling,
        body.take("stream", bool, default=False),
        streams_usage,
        streams_running_usage,
        not is_chat and body.take("echo", bool, default=False),
    )
    body.refuse_rest(_NEUTRAL)
    _check_call(call, model)
    return call


def _check_call(call: CompletionCall, model: LoadedModel) -> None:
    """Raises BadParameter if the model lacks an input or output that the call needs, or the call asks too much."""
    inputs, outputs, subject = served_inputs(model), model.signature.outputs, f"model {quote(model.name)}"
    name = next(iter(call.prompts[0]))
    if "text_output" not in outputs or not inputs & {"text_input", "messages"}:
        problem = f"{subject} completes no text: it lacks the input text_input or the output text_output"
        raise BadParameter("model", problem)
    if name not in inputs:
        template = "a chat template; name a tokenizer with --tokenizer, or use /v1/completions"
        lack = {"messages": template, "input_ids": "a way to take tokens; send text"}
        raise BadParameter("model", f"{subject} has no input {quote(name)}, and so lacks {lack.get(name, 'a prompt')}")
    if call.logprobs is not None and "logprobs" not in outputs:
        raise BadParameter("logprobs", f"{subject} has no output 'logprobs'; leave the parameter out")
    if call.echoes and (call.logprobs is not None or name != "text_input"):
        problem = "the parameter 'echo' is supported only for a prompt of text, and without 'logprobs'"
        raise BadParameter("echo", problem)
    if len(call.prompts) * call.copies > _MAX_CHOICES:
        raise BadParameter("prompt", f"a call may have {_MAX_CHOICES} choices, got {len(call.prompts) * call.copies}")


def _sampling_members(sampling: Mapping[str, Any], inputs: Mapping[str, object]) -> dict[str, Any]:
    """Maps sampling parameters to one JSON input if the model has that, else each to an input or a parameter."""
    if "sampling_parameters" in inputs:
        return {"sampling_parameters": json.dumps(sampling)}
    members = {}
    for name, value in sampling.items():
        input_name = next((each for each in (f"sampling_param_{name}", name) if each in inputs), None)
        members[input_name or name] = json.dumps(value) if isinstance(value, (list, dict)) and not input_name else value
    return members


def _read_prompts(given: str | list[Any]) -> list[dict[str, Any]]:
    """Returns one model input for each prompt in `prompt`: `text_input` for a string, `input_ids` for tokens."""

    def is_tokens(value: object) -> bool:
        return isinstance(value, list) and set(map(type, value)) == {int}

    if is_tokens(given):
        return [{"input_ids": given}]
    each_one = [given] if isinstance(given, str) else given
    if len(each_one) > _MAX_CHOICES:  # before any work on them, since it holds up the server's loop
        raise BadParameter("prompt", f"'prompt' must be token ids, or up to {_MAX_CHOICES} prompts; got {quote(given)}")
    if each_one and all(isinstance(each, str) for each in each_one):
        return [{"text_input": each} for each in each_one]
    if each_one and all(map(is_tokens, each_one)):
        return [{"input_ids": each} for each in each_one]
    problem = f"'prompt' must be a string, an array of token ids, or several of either; got {quote(given)}"
    raise BadParameter("prompt", problem)


def _chat_logprobs(body: OpenAiBody) -> int | None:
    """Returns how many alternatives a chat call wants for each token, or None if it wants no log-probabilities."""
    is_wanted, count = body.take("logprobs", bool), body.take_int("top_logprobs", 0, _MAX_LOGPROBS)
    if count and not is_wanted:
        raise BadParameter("top_logprobs", "'top_logprobs' needs 'logprobs' to be true")
    return count or 0 if is_wanted else None


def _stream_options(body: OpenAiBody) -> list[bool]:
    """Returns whether `stream_options` asks for the token counts in a last chunk, and in every chunk."""
    options = body.take("stream_options", dict, default={})
    if extra := [name for name, value in options.items() if value and name not in _STREAM_OPTIONS]:
        raise BadParameter("stream_options", f"the stream option {quote(extra[0])} is not supported; leave it out")
    return [bool(options.get(name)) for name in _STREAM_OPTIONS]
