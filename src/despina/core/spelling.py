"""Tells whether an unknown name of a field, parameter or option is a misspelling of a known one.

Similarity alone cannot: `storage_type` is much like `model_type`, and `min_batch_size` like `max_batch_size`. So
names are compared word by word, and each word has to be the same but for a typo or an abbreviation.
"""

import re
from collections.abc import Iterable, Sequence

from despina.core.errors import quote

_LONGEST_NAME = 200
_SHORTEST_ABBREVIATION = 3
_SHORTEST_MISTYPED = 5  # for a name of one word: a shorter one is a letter away from too many others
_FEWEST_WORDS_TO_OMIT_ONE = 3


def meant_name(written: str, known: Iterable[str]) -> str | None:
    """Returns the one known name that `written` misspells. None if there is none, or if it could be either of two."""
    words, names = _words(written), {name: _words(name) for name in known}
    close = [name for name, other in names.items() if "".join(other) == "".join(words)]
    close = close or [name for name, other in names.items() if _has_same_words(words, other)]
    return close[0] if len(close) == 1 else None


def spelling_hint(written: str, known: Iterable[str]) -> str:
    """Returns a "did you mean" clause to append to a message, or "" unless `written` is a misspelling."""
    meant = meant_name(written, known)
    return "" if meant is None else f" (did you mean {quote(meant)}?)"


def _words(name: str) -> list[str]:
    return re.split(r"[-_. ]+", name[:_LONGEST_NAME].lower())


def _has_same_words(written: Sequence[str], known: Sequence[str]) -> bool:
    """Whether the names agree word by word. A long name may lack its last word, which is often a unit."""
    if len(written) == len(known) == 1:
        one, other = written[0], known[0]
        is_long = min(len(one), len(other)) >= _SHORTEST_MISTYPED
        is_plural = one.removesuffix("s") == other.removesuffix("s")
        return is_plural or (_is_typo(one, other) and (is_long or sorted(one) == sorted(other)))
    lacks_last = len(written) == len(known) - 1 >= _FEWEST_WORDS_TO_OMIT_ONE
    return (len(written) == len(known) or lacks_last) and all(map(_is_same_word, written, known))


def _is_same_word(one: str, other: str) -> bool:
    short, long = sorted((one, other), key=len)
    is_abbreviation = len(short) >= _SHORTEST_ABBREVIATION and long.isalpha() and long.startswith(short)
    return one == other or is_abbreviation or (len(long) > _SHORTEST_ABBREVIATION and _is_typo(one, other))


def _is_typo(one: str, other: str) -> bool:
    """Whether one letter was added, dropped, replaced or swapped. Another first letter or digit makes another word."""
    same = sum(one[:end] == other[:end] for end in range(1, len(one) + 1))  # the length of their common start
    if not same or re.findall("[0-9]", one) != re.findall("[0-9]", other):
        return False
    one, other = one[same:], other[same:]
    return other in (one[1:], one[1::-1] + one[2:]) or other[1:] in (one, one[1:])
