"""Writes a request's responses."""

import functools
import json
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from despina.core.errors import ServingError
from despina.runtime.backends.llm.generation import Generation, OutputDelta
from despina.runtime.pb_utils.errors import TritonError
from despina.runtime.pb_utils.response import InferenceResponse
from despina.runtime.pb_utils.streams import InferenceResponseSender
from despina.runtime.pb_utils.tensor import Tensor

_VALUES: dict[str, Callable[[Generation, OutputDelta], Any]] = {
    "finish_reason": lambda generation, _: str(generation.finish_reason),  # "None" until the end, as from vLLM
    "stop_reason": lambda generation, _: str(generation.stop_reason),
    "cumulative_logprob": lambda generation, _: np.float32(generation.cumulative_logprob),
    "logprobs": lambda _, delta: json.dumps(delta.logprobs),
    "num_input_tokens": lambda generation, _: np.uint32(generation.prompt_length),
    "num_output_tokens": lambda _, delta: np.uint32(delta.token_count),
    "num_cached_tokens": lambda generation, _: np.uint32(generation.cached_tokens),
    "reasoning": lambda _, delta: delta.reasoning,
    "tool_calls": lambda _, delta: json.dumps(delta.tool_calls),
}


def send_error(sender: InferenceResponseSender, error: ServingError) -> None:
    sender.send(InferenceResponse(error=TritonError(error.message, error.code)), flags=1)


def send_outputs(sender: InferenceResponseSender, values: dict[str, Any], is_final: bool) -> None:
    """Sends a response with one output of one element for each value."""
    tensors = [Tensor(name, np.array([each], object if type(each) is str else None)) for name, each in values.items()]
    sender.send(InferenceResponse(tensors), int(is_final))


class ResponseWriter:
    """The GenerationListener that sends responses. A slow client gets fewer, longer pieces, and holds up nobody."""

    def __init__(self, sender: InferenceResponseSender, streams: bool, echo: str, extras: Collection[str]) -> None:
        self._sender, self._streams, self._echo = sender, streams, echo
        self._extras = [each for each in _VALUES.items() if each[0] in extras]
        self.is_gone = sender.is_cancelled
        self.fail = functools.partial(send_error, sender)

    def on_token(self, generation: Generation) -> None:
        is_final, delta = generation.finish_reason is not None, generation.delta
        has_news = delta.text or delta.reasoning or delta.tool_calls
        if is_final or (self._streams and has_news and self._sender._sender.has_room()):
            generation.take_delta()
            text, self._echo = self._echo + delta.text, ""
            values = {name: value_of(generation, delta) for name, value_of in self._extras}
            send_outputs(self._sender, {"text_output": text, **values}, is_final)
