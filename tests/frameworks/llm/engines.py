"""Runs prompts through the language-model engine, with no server."""

import contextlib
import threading

import torch

from despina.runtime.backends.llm.engine import LlmEngine
from despina.runtime.backends.llm.generation import Generation
from despina.runtime.backends.llm.metrics import LlmMetrics
from despina.runtime.backends.llm.text import TokenSpeller

CPU = torch.device("cpu")
PROMPTS = ["a", "Hello, world", "é€😀 " * 5, "The quick brown fox jumps over the lazy dog. " * 2, "one more"]
ARGUMENTS = dict.fromkeys(
    ("model_name", "model_version", "model_instance_name", "model_instance_physical_device_id"), "m"
)


class Client:
    def __init__(self, leaves_after=None):
        self.ended, self.error, self.told, self._leaves_after = threading.Event(), None, 0, leaves_after

    def is_gone(self):
        return self.told == self._leaves_after

    def on_token(self, generation):
        self.told += 1
        if generation.finish_reason:
            self.ended.set()

    def fail(self, error):
        self.error = error
        self.ended.set()


def run(loaded, *jobs):
    """Each job is a prompt or its tokens, Parameters, and perhaps a client."""
    torch.set_num_threads(1)
    engine = LlmEngine(loaded, LlmMetrics(ARGUMENTS), contextlib.nullcontext)
    generations, speller = [], TokenSpeller(loaded.tokenizer)
    for prompt, parameters, *client in jobs:
        tokens = loaded.tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else prompt
        generations.append(Generation(loaded, tokens, parameters, client[0] if client else Client(), speller))
        engine.add(generations[-1])
        engine.wait_for_room()
    assert all(each.client.ended.wait(60) for each in generations)
    engine.close()
    return generations, engine._scheduler.preemptions


def answer(generation):
    return generation.tokens[-generation.generated :]
