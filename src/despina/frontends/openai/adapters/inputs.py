"""Puts sampling parameters in the inputs of vLLM's and TensorRT-LLM's models."""

import json
import random
import re
from typing import Any

from despina.core.errors import quote
from despina.engine.chat.formats import TextFormat
from despina.engine.models.model import LoadedModel
from despina.frontends.openai.errors import BadParameter
from despina.runtime.backends.llm.structured import AnswerFormat

Json = dict[str, Any]

_TOKENIZER_INPUTS = ("messages", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "tokenize")
_OTHER_NAMES = {"stop": "stop_words", "seed": "random_seed", "min_tokens": "min_length"}  # in some versions
_NEUTRAL: Json = {"stop": (), "stop_token_ids": (), "logit_bias": {}, "ignore_eos": False, "min_p": 0, "min_tokens": 0}
_NEUTRAL |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_GUIDE_TYPES = {"json": "json_schema", "regex": "regex", "grammar": "ebnf_grammar"}
_EXCLUDES = ("exclude_input_in_output", "sampling_param_exclude_input_from_output")
_RETURNS = ("return_finish_reason", "return_num_input_tokens", "return_num_output_tokens")


def engine_inputs(
    model: LoadedModel, format: TextFormat, sampling: Json, answer: AnswerFormat | None, streams: bool
) -> Json:
    """Returns the values of all inputs but the prompt. Raises BadParameter for what the model has no input for."""
    inputs = model.signature.inputs
    switches = dict.fromkeys((*_EXCLUDES, *_RETURNS), True) | {"return_logprobs": "logprobs" in sampling}
    if format is TextFormat.LLM_API and sampling.get("stop"):
        # That model gives stop strings to its tokenizer as bytes, and fails. So the reader of its stream finds them.
        sampling, streams = sampling | {"stop": ()}, True
    switches |= dict.fromkeys(("stream", "streaming"), streams and model.decoupled)
    switches = {name: is_on for name, is_on in switches.items() if name in inputs}
    if sampling.get("min_tokens", 0) > sampling["max_tokens"]:
        raise BadParameter("min_tokens", f"'min_tokens' must be at most max_tokens, which is {sampling['max_tokens']}")
    if sampling.get("top_p") == 0:  # which the engines refuse
        sampling = sampling | {"top_p": 1.0, "top_k": 1}
    if format is not TextFormat.VLLM:
        return switches | _tensorrt_llm_inputs(model, sampling) | (_guide_inputs(answer) if answer else {})
    for name in ("cache_salt", "logit_bias"):  # the backend leaves the token ids of a bias as strings, and fails
        if sampling.get(name):
            raise _unsupported(model, name)
    if "seed" in sampling:  # only vLLM's own server checks that it fits in 64 bits with a sign
        sampling = sampling | {"seed": (sampling["seed"] + 2**63) % 2**64 - 2**63}
    if answer:
        # The backend renamed it at about the time that it gained embeddings. Either way, it is JSON in a string.
        name = "structured_outputs" if "embedding_request" in inputs else "guided_decoding"
        sampling = sampling | {name: json.dumps({answer.kind: answer.value})}
    return switches | {"sampling_parameters": json.dumps(sampling)}


def served_inputs(model: LoadedModel) -> set[str]:
    """Returns the names of a model's inputs, and of those that its tokenizer's process takes on its behalf."""
    return {*model.signature.inputs, *(_TOKENIZER_INPUTS if model.chat and model.chat.tokenizer else ())}


def can_constrain(model: LoadedModel) -> bool:
    """Returns whether a model has an input for the format of its answer."""
    is_batcher = model.chat and model.chat.format is TextFormat.INFLIGHT_BATCHER
    return ("guided_decoding_guide" if is_batcher else "sampling_parameters") in model.signature.inputs


def _tensorrt_llm_inputs(model: LoadedModel, sampling: Json) -> Json:
    # Without top_k or top_p TensorRT-LLM is greedy, and without a seed it may draw the same numbers each time.
    defaults = {"top_p": 1.0, "seed": random.getrandbits(63)}
    values = defaults | {name: value for name, value in sampling.items() if value != _NEUTRAL.get(name)}
    values["seed"] %= 2**64
    if "top_k" in values:
        values["top_k"] = max(values["top_k"], 0)
    members = {}
    for name, value in values.items():
        spellings = (f"sampling_param_{name}", _OTHER_NAMES.get(name), name)
        if found := next((each for each in spellings if each and each in model.signature.inputs), None):
            members[found] = value
        elif name in sampling:
            raise _unsupported(model, name)
    return members


def _guide_inputs(answer: AnswerFormat) -> Json:
    kind, guide = answer.kind, json.dumps(answer.value) if answer.kind == "json" else answer.value
    if kind == "choice":
        kind, guide = "regex", "|".join(re.sub(r"[][\\^$.|?*+(){}]", r"\\\g<0>", each) for each in guide)
    return {"guided_decoding_guide_type": _GUIDE_TYPES[kind], "guided_decoding_guide": guide}


def _unsupported(model: LoadedModel, name: str) -> BadParameter:
    problem = f"the parameter {quote(name)} is not supported by model {quote(model.name)}, which has no input for it"
    return BadParameter(name, f"{problem}; leave it out")
