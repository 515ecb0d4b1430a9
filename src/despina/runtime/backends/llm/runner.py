"""The interface for running a step's tokens through a model, and the unbatched runner that works for every model.

A faster way to run a model is checked against that runner at the load, since no list could cover every architecture.
"""

import inspect
import itertools
import sys
from typing import Any, Protocol

import torch

from despina.backend import BackendError
from despina.core.errors import quote
from despina.runtime.backends.llm.scheduler import TokenSequence

Step = list[tuple[Any, int]]  # sequences, each with how many of its tokens are to run

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class StepRunner(Protocol):
    """A way to run a step's tokens through the model. It keeps each sequence's keys and values in its `cache`."""

    longest_chunk: int
    shares_prefixes: bool  # it starts a sequence that has a `prefix` from that cache

    def groups(self, step: Step) -> list[Step]:
        """Splits a step into the groups that can each run in one forward pass."""

    def run(self, group: Step) -> torch.Tensor:
        """Runs one forward pass. Returns the logits after each sequence's last token, as [sequences, vocabulary]."""


def flatten_step(group: Step) -> tuple[list[int], list[int], list[int]]:
    """Returns a pass's tokens side by side, their positions, and the index of each sequence's last."""
    ids = [token for each, count in group for token in each.tokens[each.done : each.done + count]]
    positions = [at for each, count in group for at in range(each.done, each.done + count)]
    return ids, positions, [end - 1 for end in itertools.accumulate(count for _, count in group)]


class SeparateRunner:
    """The runner that gives each sequence its own forward pass and its own transformers cache."""

    longest_chunk = sys.maxsize
    shares_prefixes = False

    def __init__(self, model: Any) -> None:
        self._model = model
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in parameters), "past_key_values")
        self._options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in parameters else {})
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        self._rescales_after = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0
        self.token_bytes, fixed_bytes = self._measure_cache()
        self.is_recurrent = not model.config.is_encoder_decoder and fixed_bytes >= self.token_bytes

    def groups(self, step: Step) -> list[Step]:
        return [[each] for each in step]

    def run(self, group: Step) -> torch.Tensor:
        ((sequence, count),) = group
        model, (cache, encoded) = self._model, sequence.cache or (None, None)
        start, end = sequence.done, sequence.done + count
        if start <= self._rescales_after < end:  # from here on all positions are scaled otherwise, the cached ones too
            start, cache = 0, None
        ids = torch.tensor([sequence.tokens[start:end]], device=model.device)
        inputs: dict[str, Any] = {"input_ids": ids}
        if sequence.source:
            encoded = encoded or model.get_encoder()(input_ids=torch.tensor([sequence.source], device=model.device))
            inputs = {"decoder_input_ids": ids, "encoder_outputs": encoded}
        outputs = model(**inputs, **self._options, **{self._cache_name: cache})
        if getattr(outputs, self._cache_name, None) is None:
            raise BackendError(
                f"a model of the type {quote(model.config.model_type)} gives no cache that could be kept for each "
                "request, so the llm backend cannot serve it; call its `generate` from a model.py"
            )
        sequence.cache = getattr(outputs, self._cache_name), encoded
        logits: torch.Tensor = outputs.logits[:, -1]
        return logits

    def make_test_sequence(self, tokens: list[int]) -> TokenSequence:
        return TokenSequence([0], tokens) if self._model.config.is_encoder_decoder else TokenSequence(tokens, [])

    def _measure_cache(self) -> tuple[int, int]:
        """Returns the bytes that a token adds to a cache, and those that it has anyway, such as recurrent state."""
        sequence = self.make_test_sequence([1, 2])
        sizes = []
        for _ in range(2):
            self.run([(sequence, len(sequence.tokens) - sequence.done)])
            sizes.append(_tensor_bytes_in(sequence.cache[0], set()))
            sequence.done = len(sequence.tokens)
            sequence.tokens.append(3)
        growth = sizes[1] - sizes[0]
        return max(growth, 1), sizes[0] - 2 * growth


class UnsupportedOptimization(Exception):
    """The reason why a faster way to run a model does not suit it."""


class LogitsCheck:
    """The reference logits of a model. It must be made while the model is still as transformers loaded it."""

    def __init__(self, plain: SeparateRunner, dtype: torch.dtype) -> None:
        self._plain = plain
        self._tolerance = 1e-3 if dtype == torch.float32 else 0.1
        self._expected = self._run_test_sequences(plain)

    def check(self, runner: StepRunner) -> None:
        """Raises UnsupportedOptimization unless `runner` reproduces the reference logits."""
        actual, expected = self._run_test_sequences(runner), self._expected
        spread = (expected - expected.mean()).norm()
        if actual.shape != expected.shape or not (actual - expected).norm() <= self._tolerance * spread:
            raise UnsupportedOptimization("its results would change")

    def _run_test_sequences(self, runner: StepRunner) -> torch.Tensor:
        """Returns the logits of three steps over two sequences, of which the second joins late."""
        sequences = [self._plain.make_test_sequence([11, 7, 23, 5, 13]), self._plain.make_test_sequence([17, 3, 19])]
        logits = {}
        for number in range(3):
            step = [(each, len(each.tokens) - each.done) for each in sequences[: number + 1]]
            for group in runner.groups(step):
                for (sequence, _), row in zip(group, runner.run(group), strict=True):
                    logits[number, sequences.index(sequence)] = row.float()
                    sequence.done = len(sequence.tokens)
                    sequence.tokens.append(8 + number)
        return torch.stack([logits[key] for key in sorted(logits)])


def _tensor_bytes_in(value: Any, seen: set[int]) -> int:
    if id(value) in seen or isinstance(value, type):
        return 0
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        return int(value.nbytes)
    if isinstance(value, (list, tuple)):
        return sum(_tensor_bytes_in(each, seen) for each in value)
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(_tensor_bytes_in(each, seen) for each in members.values())
