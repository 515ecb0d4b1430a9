"""Reads a request into a Generation, and writes its responses."""

import functools
import json
import random
from collections.abc import Callable
from typing import Any

import jinja2
import numpy as np

from despina.core.errors import ServingError, invalid, quote
from despina.runtime.backends.llm.generation import Generation, OutputDelta
from despina.runtime.backends.llm.io_tensors import EXTRAS, LISTS
from despina.runtime.backends.llm.loading import LoadedLlm
from despina.runtime.backends.llm.parameters import SamplingParams, parse_json, read_parameters
from despina.runtime.backends.llm.text import token_text
from despina.runtime.pb_utils.errors import TritonError
from despina.runtime.pb_utils.request import InferenceRequest
from despina.runtime.pb_utils.response import InferenceResponse
from despina.runtime.pb_utils.streams import InferenceResponseSender
from despina.runtime.pb_utils.tensor import Tensor

_PROMPTS = ("text_input", "messages", "input_ids")
_EXCLUDES = ("exclude_input_in_output", "exclude_input_from_output", "sampling_param_exclude_input_from_output")
_TENSORRT_LLM_MAX_TOKENS, _VLLM_MAX_TOKENS = 32, 16  # their defaults


def send_error(sender: InferenceResponseSender, error: ServingError) -> None:
    sender.send(InferenceResponse(error=TritonError(error.message, error.code)), flags=1)


class RequestReader:
    """The parser of one instance's requests: it checks the parameters, and tokenizes the prompt."""

    def __init__(self, loaded: LoadedLlm, seed: int | None, is_vllm_format: bool) -> None:
        """Takes vLLM's defaults for a model.json (`is_vllm_format`), and TensorRT-LLM's for a model.yaml."""
        self._loaded = loaded
        self._seeds = random.Random(seed)  # for the requests that have none
        self._max_tokens = _VLLM_MAX_TOKENS if is_vllm_format else _TENSORRT_LLM_MAX_TOKENS
        self._echoes = is_vllm_format and loaded.first_token is None  # an unstreamed answer starts with its prompt
        self._longest_token = max(map(len, loaded.tokenizer.get_vocab()))
        word = loaded.tokenizer("a", add_special_tokens=False)["input_ids"]
        self._text_of = functools.partial(token_text, loaded.tokenizer, after=word)

    def read(self, request: InferenceRequest) -> Generation:
        """Returns the Generation for a request, or raises ServingError if the request is invalid."""
        loaded = self._loaded
        given = json.loads(request.parameters()) | {tensor.name(): _input_value(tensor) for tensor in request.inputs()}
        prompts = {name: given.pop(name) for name in _PROMPTS if name in given}
        streams = _pop_switch(given, "stream") | _pop_switch(given, "streaming")
        excludes = [_pop_switch(given, name) for name in _EXCLUDES if name in given]
        extras = {name for name in EXTRAS if _pop_switch(given, f"return_{name}")}
        if not (named := request.requested_output_names()) > EXTRAS.keys():  # all of them is what naming none means
            extras |= named & EXTRAS.keys()
        written = parse_json("sampling_parameters", str(given.pop("sampling_parameters", "") or "{}"), dict)
        if given.get("stop") in (False, [False]):  # TensorRT-LLM's config.pbtxt has it as a flag
            del given["stop"]
        values: dict[str, Any] = {"seed": self._seeds.getrandbits(64)}
        values |= {"logprobs": 0} if extras & {"logprobs", "cumulative_logprob"} else {}
        values |= read_parameters(given, loaded.vocabulary, strict=False)
        values |= read_parameters(written, loaded.vocabulary, strict=True)

        text, tokens = self._read_prompt(prompts)
        values.setdefault("max_tokens", self._default_max_tokens(tokens))
        echoes = not any(excludes) if excludes else self._echoes and not streams and "text_input" in prompts
        client = _ResponseWriter(request.get_response_sender(), self._text_of, streams, text if echoes else "", extras)
        return Generation(loaded, tokens, SamplingParams(**values), client)

    def _default_max_tokens(self, prompt: list[int]) -> int:
        """Returns max_tokens for a request that has none: from the generation config, or else the backend's default."""
        config = self._loaded.generation
        room = (config.max_length or 0) - (len(prompt) if self._loaded.first_token is None else 1)
        return int(config.max_new_tokens or max(room, 0) or self._max_tokens)

    def _read_prompt(self, given: dict[str, Any]) -> tuple[str, list[int]]:
        """Returns the prompt's text and tokens, from the one of text_input, messages and input_ids that is given."""
        loaded = self._loaded
        if len(given) != 1:
            raise invalid(f"give the prompt as text_input, or else as messages or input_ids; got {len(given)} of these")
        ((name, value),) = given.items()
        if name == "input_ids":
            if not (isinstance(value, list) and all(0 <= token < loaded.vocabulary for token in value)):
                raise invalid(f"input_ids must be a tensor of token ids from 0 to {loaded.vocabulary - 1}")
            self._check_prompt_length(tokens := value)
            return loaded.tokenizer.decode(tokens), tokens
        text = self._apply_chat_template(str(value)) if name == "messages" else str(value)
        if len(text) > 4 * self._longest_token * loaded.context:  # tokenizing it would keep other requests waiting
            problem = f"the prompt has {len(text)} characters, far more than the model's context"
            raise invalid(f"{problem} of {loaded.context} tokens; shorten it")
        tokens = loaded.tokenizer(text, add_special_tokens=name == "text_input", verbose=False)["input_ids"]
        if not tokens and loaded.tokenizer.bos_token_id is not None:
            tokens = [loaded.tokenizer.bos_token_id]
        self._check_prompt_length(tokens)
        return text, tokens

    def _check_prompt_length(self, tokens: list[int]) -> None:
        context, is_shared = self._loaded.context, self._loaded.first_token is None
        if not tokens:
            raise invalid("the prompt is empty, and this model has no token to begin with")
        if len(tokens) + is_shared > context:
            problem = f"the prompt has {len(tokens)} tokens, but the model's context is {context} tokens"
            raise invalid(f"{problem}{', the answer included' * is_shared}; shorten it")

    def _apply_chat_template(self, text: str) -> str:
        tokenizer, messages = self._loaded.tokenizer, parse_json("messages", text, list)
        if not tokenizer.chat_template:
            fix = "send it a plain prompt, or set chat_template in its model.yaml"
            raise invalid(f"this model has no chat template; {fix}")
        if not messages or not all(_is_message(each) for each in messages):
            raise invalid(f"messages must be objects with the strings role and content, got {quote(text)}")
        try:
            prompt: str = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            prompt.encode()
        except (jinja2.TemplateError, UnicodeEncodeError) as error:
            raise invalid(f"the model's chat template does not take these messages: {error}") from None
        return prompt


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _input_value(tensor: Tensor) -> Any:
    """Returns an input tensor as a Python value, or as a list if that input takes several."""
    name, values = tensor.name(), tensor.as_numpy().ravel().tolist()
    try:
        values = [each.decode() if isinstance(each, bytes) else each for each in values]
    except UnicodeDecodeError as error:
        raise invalid(f"input {quote(name)} must be UTF-8: {error}") from None
    if name not in LISTS and len(values) != 1:
        raise invalid(f"input {quote(name)} takes one value, got {len(values)}; send a request for each")
    return values if name in LISTS else values[0]


def _pop_switch(given: dict[str, Any], name: str) -> bool:
    value = given.pop(name, False)
    if str(value).lower() not in ("true", "false"):
        raise invalid(f"{quote(name)} must be true or false, got {quote(value)}")
    return str(value).lower() == "true"


class _ResponseWriter:
    """The GenerationListener that sends responses. A slow client gets fewer, longer pieces, and holds up nobody."""

    def __init__(
        self, sender: InferenceResponseSender, text_of: Callable[[int], str], streams: bool, echo: str, extras: set[str]
    ) -> None:
        self._sender, self._text_of = sender, text_of
        self._streams, self._echo, self._extras = streams, echo, extras
        self.is_gone = sender.is_cancelled
        self.fail = functools.partial(send_error, sender)

    def on_token(self, generation: Generation) -> None:
        is_final = generation.finish_reason is not None
        if is_final or (self._streams and generation.delta.text and self._sender._sender.has_room()):
            self._sender.send(InferenceResponse(self._make_outputs(generation, generation.take_delta())), int(is_final))

    def _make_outputs(self, generation: Generation, delta: OutputDelta) -> list[Tensor]:
        text, self._echo = self._echo + delta.text, ""
        values = {
            "finish_reason": str(generation.finish_reason),  # "None" until the end, as from vLLM
            "stop_reason": str(generation.stop_reason),
            "cumulative_logprob": np.float32(generation.cumulative_logprob),
            "logprobs": self._logprobs_json(delta) if "logprobs" in self._extras else "",
            "num_input_tokens": np.uint32(generation.prompt_length),
            "num_output_tokens": np.uint32(delta.token_count),
        }
        wanted = {"text_output": text} | {name: value for name, value in values.items() if name in self._extras}
        return [Tensor(name, np.array([each], object if type(each) is str else None)) for name, each in wanted.items()]

    def _logprobs_json(self, delta: OutputDelta) -> str:
        def describe(token: int, logprob: float, rank: int) -> dict[str, object]:
            return {"logprob": logprob, "rank": rank, "decoded_token": self._text_of(token)}

        return json.dumps([{each[0]: describe(*each) for each in step} for step in delta.logprobs])
