"""Keeps the names of forwarded headers out of clients' own parameters, since a model cannot tell the two apart."""

import re

from despina.core.errors import quote
from despina.core.log import logger
from despina.core.memo import Memo
from despina.core.requests import RequestParameters

_MAX_NAME_LENGTH = 128  # a longer one counts as a match: a client chooses it, and a pattern may take quadratic time


def matches_every_name(pattern: re.Pattern[str]) -> bool:
    """Returns whether a pattern matches any name, as `.*` does. It tries two names that have nothing in common."""
    return all(map(pattern.search, ("q", "jz_w7")))


class ForwardedNames:
    """The parameter names reserved for forwarded headers. All ports share it, since a client can choose its port."""

    def __init__(self) -> None:
        self._patterns: dict[re.Pattern[str], bool] = {}  # and whether each matches every name
        self._is_reserved: Memo[str, bool] = Memo()
        self._has_warned = False

    def add(self, pattern: re.Pattern[str]) -> None:
        self._patterns[pattern] = matches_every_name(pattern)
        self._is_reserved.clear()

    def merge(self, own: RequestParameters, forwarded: dict[str, str] | None) -> RequestParameters:
        """Returns a client's parameters without those that are named like a forwarded header, and with its headers."""
        if not (own.for_model or forwarded):
            return own
        forwarded = forwarded or {}
        merged = {
            name: value
            for name, value in own.for_model.items()
            if not (self._is_name_reserved(name) or name.casefold() in forwarded)
        }
        merged.update(forwarded)
        if not self._has_warned and (dropped := own.for_model.keys() - merged.keys()):
            self._has_warned = True
            logger.warning(
                "a client's parameter %s was dropped, since a header forward pattern matches it and only a header may "
                "set it; narrow the pattern if clients need it. This is logged only once",
                quote(min(dropped)),
            )
        return own.with_model_parameters(merged)

    def _is_name_reserved(self, name: str) -> bool:
        is_reserved = self._is_reserved.get(name)
        if is_reserved is None:
            is_reserved = self._is_reserved.remember(name, self._matches_any_pattern(name.casefold()), len(name))
        return is_reserved

    def _matches_any_pattern(self, name: str) -> bool:
        # `.*` would reserve every name, so it reserves only those that look like headers: names with a hyphen.
        return any(
            ("-" in name or not matches_all) and (len(name) > _MAX_NAME_LENGTH or pattern.search(name))
            for pattern, matches_all in self._patterns.items()
        )
