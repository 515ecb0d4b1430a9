"""Chooses one request's next token.

It computes in NumPy, which for one row is several times quicker than PyTorch on a CPU, and starts no threads.
"""

import collections
import math
import random
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from despina.core.errors import Code, ServingError
from despina.runtime.backends.llm.parameters import SamplingParams

T = TypeVar("T")

_MIN_TEMPERATURE = 1e-5  # below this temperature it is greedy, since the division would overflow
_BLOCK = 256  # a draw picks one block of so many tokens first, which saves a running sum of the vocabulary

Scores = NDArray[np.float32]
Logprob = tuple[int, float, int]  # a token, its log-probability, and its rank from 1


class TokenSampler:
    """One request's sampler. What the request leaves unset comes from the generation config, as in `generate`."""

    def __init__(
        self, params: SamplingParams, config: Any, prompt: list[int], start: int, end: int, eos: list[int], device: Any
    ) -> None:
        """Prepares to sample an answer that lies between the positions `start` and `end`."""
        self._params, self._start = params, start
        hints = (params.temperature, params.top_k, params.top_p, params.min_p)
        samples = _first_not_none(params.do_sample, any(each is not None for each in hints) or bool(config.do_sample))
        defaults = config if config.do_sample else SamplingParams()
        self._temperature = _first_not_none(params.temperature, defaults.temperature, 1.0) if samples else 0.0
        self._top_k = max(_first_not_none(params.top_k, defaults.top_k, 0), 0)
        self._top_p = _first_not_none(params.top_p, defaults.top_p, 1.0)
        self._min_p = _first_not_none(params.min_p, defaults.min_p, 0.0)
        self._warpers = self._rare_warpers(config) if config.do_sample else []
        # A generator of its own, and two draws a token, so that a seed means the same in any batch and on any device.
        self._random = random.Random(None if params.seed is None else params.seed % 2**64)
        self._processors = list(_logits_processors(params, config, prompt, start, end, eos, device))

    def choose(self, logits: torch.Tensor, tokens: list[int], allowed: NDArray[np.bool_] | None = None) -> int:
        """Returns the `allowed` token that follows `tokens`, after penalties and filters. `logits` are not changed."""
        processed = logits
        if self._processors:
            history, batch = torch.from_numpy(np.array([tokens])).to(logits.device), logits[None]
            for process in self._processors:
                batch = process(history, batch)
            processed = batch[0]
        scores = processed.cpu().numpy()
        if biases := self._biases(tokens):
            scores = scores.copy()
            scores[[*biases]] += np.array([*biases.values()], np.float32)
        ids = None if allowed is None else np.flatnonzero(allowed)
        if ids is not None:
            scores = scores[ids]
            if scores.max() == -np.inf:  # the grammar wins over min_tokens, bad words and the like
                scores = logits.cpu().numpy()[ids]
        chosen = int(scores.argmax())
        if not math.isfinite(best := scores[chosen]):
            problem = "the model's scores for the next token are not finite"
            raise ServingError(Code.INTERNAL, f"{problem}; if its dtype is float16, try bfloat16 or float32")
        if self._temperature >= _MIN_TEMPERATURE and self._top_k != 1:
            chosen = self._draw(scores, best)
        return chosen if ids is None else int(ids[chosen])

    def _biases(self, tokens: list[int]) -> dict[int, float]:
        """Returns what to add to tokens' logits: logit_bias, less the presence and frequency penalties."""
        params = self._params
        biases = dict(params.logit_bias or {})
        if params.presence_penalty or params.frequency_penalty:
            for token, count in collections.Counter(tokens[self._start :]).items():
                biases[token] = biases.get(token, 0.0) - params.presence_penalty - params.frequency_penalty * count
        return biases

    def _rare_warpers(self, config: Any) -> list[Any]:
        """Returns transformers' own filters in its order, if the config has one that `_least_weight` lacks."""
        first = [transformers.TopHLogitsWarper(config.top_h)] if config.top_h is not None else []
        last = [transformers.TypicalLogitsWarper(config.typical_p)] if _first_not_none(config.typical_p, 1) < 1 else []
        if 0 < (config.epsilon_cutoff or 0) < 1:
            last.append(transformers.EpsilonLogitsWarper(config.epsilon_cutoff))
        if 0 < (config.eta_cutoff or 0) < 1:
            last.append(transformers.EtaLogitsWarper(config.eta_cutoff))
        if not (first or last):
            return []
        first += [transformers.TopKLogitsWarper(self._top_k)] if self._top_k else []
        first += [transformers.TopPLogitsWarper(self._top_p)] if self._top_p < 1 else []
        first += [transformers.MinPLogitsWarper(self._min_p)] if self._min_p else []
        return first + last

    def _draw(self, scores: Scores, best: float) -> int:
        """Filters the `scores`, whose highest is `best`, and draws the index of one at random by their softmax."""
        with np.errstate(over="ignore"):
            weights = scores - best
            weights *= 1 / self._temperature
        for warp in self._warpers:
            weights = warp(None, torch.from_numpy(weights)[None])[0].numpy()
        np.exp(weights, out=weights)
        if not self._warpers and (least := self._least_weight(weights)):
            weights *= weights >= least
        start = _BLOCK * self._pick(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        return start + self._pick(weights[start : start + _BLOCK])

    def _pick(self, weights: Scores) -> int:
        bounds = weights.cumsum(dtype=np.float64)
        return int(bounds.searchsorted(bounds[-1] * (1 - self._random.random())))

    def _least_weight(self, weights: Scores) -> float:
        """Returns the lowest of the `weights`, whose highest is 1, that top_k, top_p and min_p leave."""
        least = self._min_p
        if 0 < self._top_k < len(weights):
            weights = np.partition(weights, -self._top_k)[-self._top_k :]
            least = max(least, float(weights[0]))
        if self._top_p < 1:
            total = float(weights.sum())
            # The tokens below this bound cannot add up to what top_p cuts off, so they need no sorting.
            likely = np.sort(weights[weights >= min((1 - self._top_p) * total / len(weights), 1)])[::-1]
            last = int(likely.cumsum(dtype=np.float64).searchsorted(self._top_p * total))
            least = max(least, float(likely[min(last, len(likely) - 1)]))
        return least


def logprobs_of(logits: torch.Tensor, token: int, others: int) -> list[Logprob]:
    """Returns the log-probabilities, before penalties and temperature, of `token` and then of the likeliest others."""
    scores = logits.cpu().numpy()
    offset = float(scores.max()) + math.log(np.exp(scores - scores.max()).sum())
    others = min(others, len(scores))
    best = np.flatnonzero(scores >= np.partition(scores, -others)[-others]) if others else np.empty(0, int)
    likeliest = best[np.argsort(-scores[best], kind="stable")[:others]].tolist()
    ranks = {token: int(np.count_nonzero(scores > scores[token])) + 1}
    ranks |= {each: rank for rank, each in enumerate(likeliest, 1) if each != token}
    return [
        (each, max(float(scores[each]) - offset, -9999.0), rank) for each, rank in ranks.items()
    ]  # JSON has no -inf


def _logits_processors(
    params: SamplingParams, config: Any, prompt: list[int], start: int, end: int, eos: list[int], device: Any
) -> Iterator[Any]:
    """Yields the logits processors that the request and the config ask for, in the order that `generate` has them."""
    if config.sequence_bias:
        yield transformers.SequenceBiasLogitsProcessor(config.sequence_bias)
    if (penalty := _first_not_none(config.encoder_repetition_penalty, 1.0)) != 1:
        yield transformers.EncoderRepetitionPenaltyLogitsProcessor(
            float(penalty), torch.tensor([prompt], device=device)
        )
    if (penalty := _first_not_none(params.repetition_penalty, config.repetition_penalty, 1.0)) != 1:
        yield transformers.RepetitionPenaltyLogitsProcessor(float(penalty))
    if config.no_repeat_ngram_size:
        yield transformers.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size)
    if size := config.encoder_no_repeat_ngram_size:
        yield transformers.EncoderNoRepeatNGramLogitsProcessor(size, torch.tensor([prompt], device=device))
    if config.bad_words_ids:
        yield transformers.NoBadWordsLogitsProcessor(config.bad_words_ids, eos)
    fewest = params.min_tokens or config.min_new_tokens
    shortest = min(start + fewest, end) if fewest else config.min_length or 0
    if shortest > start and (stop_ids := [*eos, *params.stop_token_ids]):
        yield transformers.MinLengthLogitsProcessor(shortest, stop_ids, device)
    if config.forced_bos_token_id is not None:
        yield transformers.ForcedBOSTokenLogitsProcessor(config.forced_bos_token_id)
    if config.forced_eos_token_id is not None:
        yield transformers.ForcedEOSTokenLogitsProcessor(end, config.forced_eos_token_id, device)
    if config.remove_invalid_values:
        yield transformers.InfNanRemoveLogitsProcessor()
    if config.exponential_decay_length_penalty and eos:
        yield transformers.ExponentialDecayLengthPenalty(config.exponential_decay_length_penalty, eos, start)
    if config.suppress_tokens:
        yield transformers.SuppressTokensLogitsProcessor(config.suppress_tokens, device)
    if config.begin_suppress_tokens:
        is_forced = start == 1 and config.forced_bos_token_id is not None
        yield transformers.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, start + is_forced, device)


def _first_not_none(*choices: T | None) -> T:
    return next(each for each in choices if each is not None)
