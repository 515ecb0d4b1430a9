"""The state of one request's answer while it is generated."""

import functools
import math
import time
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from despina.core.errors import ServingError
from despina.runtime.backends.llm.loading import LoadedLlm
from despina.runtime.backends.llm.matcher import GrammarMatcher
from despina.runtime.backends.llm.parameters import SamplingParams
from despina.runtime.backends.llm.reply import ReplyParser, ReplyParts
from despina.runtime.backends.llm.sampling import TokenSampler, logprobs_of
from despina.runtime.backends.llm.scheduler import TokenSequence
from despina.runtime.backends.llm.stops import StopFinder
from despina.runtime.backends.llm.text import Detokenizer, TokenSpeller


@dataclass
class OutputDelta(ReplyParts):
    """The parts of the reply, the token count and the log-probabilities that have not been sent to the client yet."""

    token_count: int = 0
    logprobs: list[dict[int, dict[str, Any]]] = field(default_factory=list)  # in vLLM's format, with bytes


class GenerationListener(Protocol):
    """The receiver of a generation's output. The engine calls it on the loop's thread."""

    def is_gone(self) -> bool: ...

    def on_token(self, generation: "Generation") -> None:
        """Sends the new output, or leaves it for later unless the generation has finished. It never blocks."""

    def fail(self, error: ServingError) -> None: ...


class Generation(TokenSequence):
    """One request's sequence, with its sampler, its detokenizer and the conditions that end it."""

    def __init__(
        self,
        loaded: LoadedLlm,
        prompt: list[int],
        params: SamplingParams,
        client: GenerationListener,
        speller: TokenSpeller,
    ) -> None:
        if loaded.first_token is None:
            super().__init__(list(prompt), [])
        else:
            super().__init__([loaded.first_token], prompt)
        self.client = client
        self.cache_salt = params.cache_salt
        self.parser: ReplyParser | None = None
        self.prompt_length = len(prompt)
        self.delta = OutputDelta()
        self.cumulative_logprob = 0.0  # only if `params` has logprobs
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.last_event = time.monotonic()  # its arrival, and then its latest token
        self._loaded, self._params, self._speller = loaded, params, speller
        self._matcher: GrammarMatcher | None = None
        self._start = len(self.tokens)
        self._end = min(self._start + (params.max_tokens or loaded.context), loaded.context)
        config = loaded.generation
        self._deadline = self.last_event + (math.inf if config.max_time is None else config.max_time)
        eos: list[int] = [] if params.ignore_eos else config.eos_token_id
        self._stop_tokens = [*eos, *params.stop_token_ids]
        stops = [] if params.ignore_eos else config.stop_strings
        self._sampler = TokenSampler(params, config, prompt, self._start, self._end, eos, loaded.device)
        decode = functools.partial(
            loaded.tokenizer.decode, skip_special_tokens=params.skip_special_tokens, clean_up_tokenization_spaces=False
        )
        self._detokenizer = Detokenizer(decode, self.tokens)
        self._stops = StopFinder([*params.stop, *stops], params.include_stop_str_in_output)

    @property
    def generated(self) -> int:
        """The number of tokens in the answer so far."""
        return len(self.tokens) - self._start

    @property
    def drops_space(self) -> bool:
        """Whether the next token would lose its leading space, as SentencePiece's does at the start of a text."""
        word = self._speller.word
        return self._speller.spell(word[0])[0].startswith(" ") and not self._detokenizer.peek(word).startswith(" ")

    def constrain(self, matcher: GrammarMatcher) -> None:
        """Makes the answer follow a grammar. Raises ServingError if no token can begin it."""
        matcher.allowed(self._loaded.vocabulary, self._stop_tokens)  # the first mask is the dearest, so not in the loop
        self._matcher = matcher

    def take_delta(self) -> OutputDelta:
        delta, self.delta = self.delta, OutputDelta()
        return delta

    def advance(self, logits: torch.Tensor) -> None:
        """Samples the next token from `logits`, adds its text to `delta`, and sets `finish_reason` at the end."""
        params, delta, stops, matcher, parser = self._params, self.delta, self._stops, self._matcher, self.parser
        allowed = None
        if matcher:
            allowed = matcher.allowed(len(logits), self._stop_tokens)
            eos = self._loaded.generation.eos_token_id
            if params.ignore_eos and allowed.sum() > allowed[eos].sum():
                allowed[eos] = False
        token = self._sampler.choose(logits, self.tokens, allowed)
        is_stop_token = token in self._stop_tokens
        if params.logprobs is not None:
            self._add_logprobs(logits, token, params.logprobs)
        self.tokens.append(token)
        delta.token_count += 1
        is_whole = is_stop_token or (matcher is not None and matcher.advance(token))
        is_last = is_whole or len(self.tokens) >= self._end or time.monotonic() > self._deadline
        text = "" if is_stop_token else self._detokenizer.add(token)
        text += self._detokenizer.flush() if is_last else ""
        if parser and params.skip_special_tokens and not is_stop_token:
            text += parser.delimiters.get(token, "")
        text = stops.add(text, may_stop=self.generated >= params.min_tokens)
        if is_last or stops.found:
            text += stops.flush()
            self.finish_reason = "stop" if is_whole or stops.found else "length"
            self.stop_reason = stops.found or (token if token in params.stop_token_ids else None)
        if parser:
            parser.add(text, delta, self.finish_reason)
            self.finish_reason = "stop" if parser.is_complete else self.finish_reason
        else:
            delta.text += text

    def _add_logprobs(self, logits: torch.Tensor, chosen: int, others: int) -> None:
        """Records the log-probabilities of a token that is about to be added, with the bytes that each would add."""
        speller = self._speller
        step: dict[int, dict[str, Any]] = {}
        drops_space = not self.generated and self.drops_space
        for token, logprob, rank in logprobs_of(logits, chosen, others):
            text, data = speller.spell(token)
            if drops_space:
                text, data = text.removeprefix(" "), data.removeprefix(b" ")
            if token in self._stop_tokens or (token in speller.special and self._params.skip_special_tokens):
                data = b""
            step[token] = {"logprob": logprob, "rank": rank, "decoded_token": text, "bytes": [*data]}
        self.delta.logprobs.append(step)
        self.cumulative_logprob += step[chosen]["logprob"]
