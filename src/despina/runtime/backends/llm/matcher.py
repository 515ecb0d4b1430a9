"""Constrained decoding: compiles grammars with llguidance, and tells which tokens each allows next."""

import functools
import json
import re
import subprocess
import sys
import time
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
from numpy.typing import NDArray

from despina.core.errors import ServingError, invalid
from despina.core.limits import MIB
from despina.runtime.backends.llm.text import TokenSpeller

_MAX_GRAMMAR_BYTES = MIB // 2
_CACHED_GRAMMARS = 32
_LONGEST_REASON = 500
# The CPU time that a request's masks may take from the loop that all requests share: at once, and for each token.
_BURST_SECONDS, _TOKEN_SECONDS = 0.5, 0.025
_CHECK = [sys.executable, "-I", "-S", str(Path(__file__).with_name("grammar_check.py")), *llguidance.__path__]
_CHECK_SECONDS = 30  # on a busy host; the script limits its own CPU time
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class GrammarMatcher:
    """One answer's position in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        self._seconds_left = _BURST_SECONDS

    def allowed(self, width: int, ends: Sequence[int]) -> NDArray[np.bool_]:
        """Returns which of `width` tokens may come next. Those in `ends` may if the text so far is a whole answer."""
        matcher, start = self._matcher, time.thread_time()
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), count=width, bitorder="little")
        self._seconds_left = min(self._seconds_left + _TOKEN_SECONDS, _BURST_SECONDS) - (time.thread_time() - start)
        if matcher.is_error() or self._seconds_left < 0:
            raise _stuck(matcher.get_error() or "it takes too long for each token")
        mask[[each for each in ends if each < width]] = matcher.is_accepting()
        if not mask.any():
            raise _stuck("NoExtensionBias")
        return mask.view(np.bool_)

    def advance(self, token: int) -> bool:
        """Consumes a token, and returns whether the answer is complete and cannot go on."""
        if not self._matcher.consume_token(token):
            raise _stuck(self._matcher.get_error())
        return bool(self._matcher.is_stopped())


def _stuck(reason: str) -> ServingError:
    if "NoExtension" in reason:
        return invalid("the model's vocabulary has no token for what the schema or grammar needs next; change that")
    return invalid(f"the schema or grammar cannot be followed: {reason[:_LONGEST_REASON]}; simplify it")


class GrammarCompiler:
    """One model's compiler of grammars, which keeps the latest. It runs before a request joins the generation loop."""

    def __init__(self, tokenizer: Any, vocabulary: int, eos: list[int]) -> None:
        self._tokenizer, self._vocabulary, self._eos = tokenizer, vocabulary, eos
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def matcher(self, parts: str) -> GrammarMatcher:
        """Returns a new matcher for a grammar from `build_grammar`, or refuses the request."""
        if len(parts) > _MAX_GRAMMAR_BYTES:
            raise invalid(f"the schemas and grammars have {len(parts)} bytes; the limit is {_MAX_GRAMMAR_BYTES}")
        if isinstance(compiled := self._compiled(parts), str):
            raise invalid(f"the schema or grammar is invalid or not supported: {compiled[:_LONGEST_REASON]}")
        return GrammarMatcher(compiled.deep_copy())

    def literal(self, text: str) -> int | None:
        """Returns the token by which a grammar has to name `text`, if it is a special one."""
        token: int | None = self._added_tokens.get(text)
        return token if token is not None and self._tokens.is_special_token(token) else None

    def _compile(self, parts: str) -> llguidance.LLMatcher | str:
        """Returns a matcher at its start, or what is wrong with the grammar."""
        check = subprocess.run(_CHECK, input=parts.encode(), capture_output=True, timeout=_CHECK_SECONDS, check=False)
        if check.returncode < 0:
            return "it is too large or too deeply nested to compile; simplify it"
        if not check.stdout:
            raise RuntimeError(f"cannot check a grammar: {check.stderr.decode(errors='replace')[-_LONGEST_REASON:]}")
        grammar, problem = json.loads(check.stdout)
        if problem:
            return re.sub("Enable 'coerce_one_of'.*", "Use anyOf", problem)  # a client cannot set that option
        matcher = llguidance.LLMatcher(self._tokens, grammar, log_level=0, limits=_LIMITS)
        return matcher.get_error() or matcher

    @functools.cached_property
    def _added_tokens(self) -> dict[str, int]:
        return dict(self._tokenizer.get_added_vocab())

    @functools.cached_property
    def _tokens(self) -> llguidance.LLTokenizer:
        """llguidance's index of the vocabulary, which takes up to a second to build."""
        tokenizer = self._tokenizer
        size = max(len(tokenizer), self._vocabulary)
        try:
            return llguidance.hf.from_tokenizer(tokenizer, size, self._eos or None)
        except ValueError:  # it reads only tokenizers with a token for each byte, and so not T5's
            speller = TokenSpeller(tokenizer)
            tokens = [b"\xff" * (each in speller.special) + speller.spell(each)[1] for each in range(len(tokenizer))]
            # A last token that the model lacks is the end, since `allowed` decides about the real ones.
            vocabulary = _Vocabulary(tokens=[*tokens, b"\xff<end>"], eos_token_id=len(tokens), bos_token_id=None)
            return llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), max(size, len(tokens) + 1))


class _Vocabulary(types.SimpleNamespace):
    """A list of tokens in the form that llguidance takes. Our grammars force no tokens, so it need not tokenize."""

    def __call__(self, text: bytes) -> list[int]:
        return []
