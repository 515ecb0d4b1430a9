"""Shortens a text before the model's tokenizer sees it, which would read all of it only to drop the most."""

from typing import Any

_MOST_CHARACTERS = 1 << 20
_GROWTH = 8  # also the characters that a token is first taken to have


def clip_unseen(tokenizer: Any, text: str, max_length: int | None) -> str:
    """Returns a text of bounded size that gives the same tokens as `text` once it is truncated to `max_length`."""
    if not max_length:
        return text[:_MOST_CHARACTERS]
    if getattr(tokenizer, "truncation_side", "right") == "left":
        return text[-_characters_for(2 * max_length) :]
    if len(text) <= max_length * _GROWTH:
        return text
    return clip(tokenizer, text, 2 * max_length)  # the tokens next to a cut may differ


def _characters_for(tokens: int) -> int:
    """Returns how much of a text is searched for `tokens`. Spaces, or one endless word, take time and make none."""
    return min(64 * max(tokens, 1024), _MOST_CHARACTERS)


def clip(tokenizer: Any, text: str, tokens: int) -> str:
    """Returns the start of `text` that holds its first `tokens` tokens, at a cost in proportion to that number."""
    text = text[: _characters_for(tokens)]
    if len(text) * 4 < tokens:  # a token has at least a byte
        return text
    size, has_offsets = tokens * _GROWTH, getattr(tokenizer, "is_fast", False)
    while True:
        head = text[:size]
        read = tokenizer(head, add_special_tokens=False, return_offsets_mapping=has_offsets, verbose=False)
        if len(read["input_ids"]) > tokens:
            if has_offsets:
                return head[: read["offset_mapping"][tokens - 1][1]]
            return str(tokenizer.decode(read["input_ids"][:tokens]))
        if size >= len(text):
            return head
        size *= _GROWTH
