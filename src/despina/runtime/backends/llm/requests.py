"""Reads a request into a Generation."""

import json
import random
from typing import Any

from despina.core.errors import invalid, quote
from despina.runtime.backends.llm import structured
from despina.runtime.backends.llm.generation import Generation
from despina.runtime.backends.llm.grammars import build_grammar
from despina.runtime.backends.llm.io_tensors import EXTRAS, LISTS
from despina.runtime.backends.llm.loading import LoadedLlm
from despina.runtime.backends.llm.matcher import GrammarCompiler
from despina.runtime.backends.llm.outputs import ResponseWriter, send_outputs
from despina.runtime.backends.llm.parameters import SamplingParams, parse_json, pop_switch, read_parameters
from despina.runtime.backends.llm.prompts import Prompt, PromptReader
from despina.runtime.backends.llm.reply import ReplyParser, ReplyPlan
from despina.runtime.backends.llm.text import TokenSpeller
from despina.runtime.pb_utils.request import InferenceRequest
from despina.runtime.pb_utils.tensor import Tensor

_EXCLUDES = ("exclude_input_in_output", "exclude_input_from_output", "sampling_param_exclude_input_from_output")
_TENSORRT_LLM_MAX_TOKENS, _VLLM_MAX_TOKENS = 32, 16  # their defaults


class RequestReader:
    """The parser of one instance's requests: it checks parameters, tokenizes the prompt and compiles any grammar."""

    def __init__(self, loaded: LoadedLlm, seed: int | None, is_vllm_format: bool) -> None:
        """Takes vLLM's defaults for a model.json (`is_vllm_format`), and TensorRT-LLM's for a model.yaml."""
        self._loaded = loaded
        self._seeds = random.Random(seed)  # for the requests that have none
        self._max_tokens = _VLLM_MAX_TOKENS if is_vllm_format else _TENSORRT_LLM_MAX_TOKENS
        self._echoes = is_vllm_format and loaded.first_token is None  # an unstreamed answer starts with its prompt
        self._speller = TokenSpeller(loaded.tokenizer)
        self._prompts = PromptReader(loaded, self._speller.special)
        self._grammars = GrammarCompiler(loaded.tokenizer, loaded.vocabulary, loaded.generation.eos_token_id)

    def read(self, request: InferenceRequest) -> tuple[Generation, ReplyPlan] | None:
        """Returns a request's Generation and plan, or None once it has answered one that only tokenizes.

        If the plan is constrained, `constrain` has to follow. Raises ServingError.
        """
        loaded = self._loaded
        given = json.loads(request.parameters()) | {tensor.name(): _input_value(tensor) for tensor in request.inputs()}
        only_tokenizes = pop_switch(given, "tokenize")
        prompt = self._prompts.read(given, only_tokenizes)
        if only_tokenizes:
            send_outputs(request.get_response_sender(), {"text_output": self._describe_tokens(prompt, given)}, True)
            return None
        tokens = self._prompts.tokens_to_run(prompt)
        streams = pop_switch(given, "stream") | pop_switch(given, "streaming")
        excludes = [pop_switch(given, name) for name in _EXCLUDES if name in given]
        extras = {name for name in EXTRAS if pop_switch(given, f"return_{name}")}
        if not (named := request.requested_output_names()) > EXTRAS.keys():  # all of them is what naming none means
            extras |= named & EXTRAS.keys()
        extras |= {"tool_calls", "reasoning"} if prompt.tools else set()
        written = parse_json("sampling_parameters", str(given.pop("sampling_parameters", "") or "{}"), dict)
        if given.get("stop") in (False, [False]):  # TensorRT-LLM's config.pbtxt has it as a flag
            del given["stop"]
        formats = {name: each.pop(name) for each in (given, written) for name in structured.NAMES if name in each}
        answer = structured.read_answer_format(formats)
        values: dict[str, Any] = {"seed": self._seeds.getrandbits(64), "max_tokens": self._default_max_tokens(tokens)}
        values |= {"logprobs": 0} if extras & {"logprobs", "cumulative_logprob"} else {}
        values |= read_parameters(given, loaded.vocabulary, strict=False)
        values |= read_parameters(written, loaded.vocabulary, strict=True)

        echoes = not any(excludes) if excludes else self._echoes and not streams and prompt.source == "text_input"
        client = ResponseWriter(request.get_response_sender(), streams, prompt.text if echoes else "", extras)
        generation = Generation(loaded, tokens, SamplingParams(**values), client, self._speller)
        reasons = prompt.source == "messages" and "reasoning" in extras
        plan = self._prompts.template.plan_reply(prompt.text, answer, prompt.tools, reasons)
        if template := plan.response_template():
            generation.parser = ReplyParser(plan, template, prompt.text, self._speller.special)
        return generation, plan

    def constrain(self, generation: Generation, plan: ReplyPlan) -> None:
        """Makes a generation follow its plan's grammar. A new one can take seconds. Raises ServingError."""
        grammar = build_grammar(plan, self._grammars.literal, generation.drops_space)
        generation.constrain(self._grammars.matcher(grammar))

    def _default_max_tokens(self, prompt: list[int]) -> int:
        """Returns max_tokens for a request that has none: from the generation config, or else the backend's default."""
        config = self._loaded.generation
        room = (config.max_length or 0) - (len(prompt) if self._loaded.first_token is None else 1)
        return int(config.max_new_tokens or max(room, 0) or self._max_tokens)

    def _describe_tokens(self, prompt: Prompt, given: dict[str, Any]) -> str:
        """Returns the JSON that vLLM's /tokenize gives for a prompt, or its /detokenize for one of token ids."""
        if prompt.source == "input_ids":
            return json.dumps({"prompt": prompt.text})
        tokens, loaded = prompt.tokens, self._loaded
        pieces = loaded.tokenizer.convert_ids_to_tokens(tokens) if pop_switch(given, "return_token_strs") else None
        return json.dumps(
            {"count": len(tokens), "max_model_len": loaded.context, "tokens": tokens, "token_strs": pieces}
        )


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
