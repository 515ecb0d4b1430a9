"""Turns tokens into text as they come, and releases only the text that can no longer change."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 5  # tokens of the prompt: a token's text may depend on those before it, as a leading space does
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
_MOST_SILENT = 16  # tokens without text that are kept, each to be decoded again
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")  # SentencePiece's
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}  # in a byte-level vocabulary


class Detokenizer:
    """An incremental decoder: it decodes a short window of the latest tokens, and returns the text that is new."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        # From a character's start: to Llama's tokenizer, one stray byte spoils all the bytes that follow it.
        windows = [list(prompt[-_CONTEXT - more :]) for more in range(_LONGEST_CHARACTER)]
        self._window = next((each for each in windows if not decode(each).startswith(_UNFINISHED)), windows[0])
        self._given = len(self._window)  # how many of the window's tokens have had their text
        self._before = decode(self._window)

    def add(self, token: int) -> str:
        """Adds a token, and returns the new text. That is empty while a character's bytes are incomplete."""
        self._window.append(token)
        text = self._decode(self._window)
        return "" if text.endswith(_UNFINISHED) else self._take_new_text(text)

    def peek(self, tokens: list[int]) -> str:
        """Returns the text that `tokens` would add."""
        return self._decode([*self._window, *tokens])[len(self._before) :]

    def flush(self) -> str:
        return self._take_new_text(self._decode(self._window))

    def _take_new_text(self, text: str) -> str:
        """Returns the part of the window's `text` that is new, and moves the window on."""
        new = text[len(self._before) :]
        if new:
            del self._window[: self._given]
            self._before, self._given = self._decode(self._window), len(self._window)
        elif len(self._window) - self._given >= _MOST_SILENT:
            del self._window[self._given :]
        return new


class TokenSpeller:
    """The text and the bytes of a tokenizer's single tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.word: list[int] = tokenizer("a", add_special_tokens=False)["input_ids"]
        self.special = {id: each.content for id, each in tokenizer.added_tokens_decoder.items() if each.special}
        self._word_length = len(self._decode(self.word))
        self._spelt: dict[int, tuple[str, bytes]] = {}

    def spell(self, token: int) -> tuple[str, bytes]:
        """Returns a token's text as it reads after other tokens, and its bytes, which may be part of a character."""
        if token not in self._spelt:
            # Alone, a SentencePiece token would lose its leading space.
            text = self._decode([*self.word, token])[self._word_length :]
            piece = self._tokenizer.convert_ids_to_tokens(token) if _UNFINISHED in text else _UNFINISHED
            if byte := _BYTE_TOKEN.fullmatch(piece):
                data = bytes.fromhex(byte[1])
            else:
                data = bytes(_BYTE_OF[each] for each in piece) if _BYTE_OF.keys() >= {*piece} else text.encode()
            self._spelt[token] = text, data
        return self._spelt[token]

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
