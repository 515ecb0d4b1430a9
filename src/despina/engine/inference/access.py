"""Who may call what: the API key, and Triton's restricted APIs."""

import hmac
import re
from typing import Final

from despina.core.errors import Code, ServingError
from despina.core.memo import Memo
from despina.core.requests import is_reserved_parameter
from despina.engine.inference.access_rules import PortAccess, Restriction
from despina.engine.inference.context import Api, RequestContext

_compare: Final = hmac.compare_digest

TRACE_HEADERS: Final = ("traceparent", "tracestate")

_KEY_HEADERS: Final = ("authorization", "x-api-key")
_OPERATOR_APIS: Final = (Api.STATISTICS, Api.MODEL_REPOSITORY, Api.LOGGING)
_NO_KEY: Final = "this server needs its API key: send the header 'Authorization: Bearer KEY' or 'X-API-Key: KEY'"
_WITHOUT_KEY: Final[dict[Api, ServingError]] = {
    api: ServingError(Code.UNAUTHENTICATED, _NO_KEY) for api in Api if api is not Api.HEALTH
}


class _Secret:
    """A secret whose comparison time depends only on the guess, so that not even its length leaks."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text.encode()

    def matches(self, given: str) -> bool:
        # If the lengths differ, this compares its second argument to itself, and returns False.
        return _compare(self._text, given.encode("latin-1", "replace"))


class _RestrictionCheck:
    __slots__ = ("denied", "header", "hides_models", "proves_operator", "secret")

    def __init__(self, restriction: Restriction) -> None:
        self.header = restriction.header
        self.secret = _Secret(restriction.value)
        self.hides_models = Api.METADATA in restriction.apis or Api.MODEL_REPOSITORY in restriction.apis
        is_for_operators = any(api in restriction.apis for api in _OPERATOR_APIS)
        self.proves_operator = is_for_operators and Api.INFERENCE not in restriction.apis
        problem = f"This API is restricted, expecting header '{restriction.header}' with its value"
        self.denied = dict.fromkeys(restriction.apis, ServingError(Code.RESTRICTED, problem))


class Authenticator:
    """Checks a request's headers against one port's key and restrictions. The engine enforces the result."""

    def __init__(self, api_key: str, port: PortAccess, opened_during_drain: bool = False) -> None:
        self.cors_origins = port.cors_origins
        self._key = _Secret(api_key) if api_key else None
        self._restrictions = [_RestrictionCheck(each) for each in port.restrictions]
        self._forward_pattern = port.forward_pattern
        self._is_forwarded: Memo[str, bool] = Memo()  # by a header's name
        self._secret_headers = {each.header for each in port.restrictions} | set(_KEY_HEADERS if api_key else ())
        self._opened_during_drain = opened_during_drain

    def reads_header(self, name: str) -> bool:
        """Returns whether `context` needs the header, apart from its use of TRACE_HEADERS for tracing."""
        return name in self._secret_headers or bool(self._forward_pattern and self._forward_pattern.search(name))

    def context(self, headers: dict[str, str], deadline_ns: int = 0) -> RequestContext:
        """Returns the RequestContext for `headers`, which have lower-case names and values read as Latin-1."""
        context = RequestContext(deadline_ns=deadline_ns, opened_during_drain=self._opened_during_drain)
        for each in self._restrictions:
            if not each.secret.matches(headers.get(each.header, "")):
                context.denied = {**context.denied, **each.denied} if context.denied else each.denied
                context.hides_models = context.hides_models or each.hides_models
            elif each.proves_operator:
                context.is_operator = True
        if self._key is not None and not _has_key(headers, self._key):
            context.denied = {**context.denied, **_WITHOUT_KEY}
            context.hides_models = True
        if self._forward_pattern is not None:
            context.forwarded = self._forwarded_headers(headers, self._forward_pattern)
        if trace_parent := headers.get("traceparent", ""):
            context.trace_parent, context.trace_state = trace_parent, headers.get("tracestate", "")
        return context

    def _forwarded_headers(self, headers: dict[str, str], pattern: re.Pattern[str]) -> dict[str, str]:
        """Returns the headers that match `pattern`, less pseudo-headers, secrets and reserved names."""
        forwarded = {}
        for name, value in headers.items():
            is_wanted = self._is_forwarded.get(name)
            if is_wanted is None:
                is_ours = name.startswith(":") or name in self._secret_headers or is_reserved_parameter(name)
                is_wanted = self._is_forwarded.remember(name, not is_ours and bool(pattern.search(name)), len(name))
            if is_wanted:
                forwarded[name] = _as_utf8(value)
        return forwarded


def add_spellings(forwarded: dict[str, str], fields: list[tuple[str, str]]) -> None:
    """Adds each forwarded header under the name that the client wrote, beside its lower-case name.

    A spelling gets only its own lines' values. With those of all lines, many spellings would take quadratic space.
    """
    for name, value in fields:
        key = name.lower()
        if key != name and key in forwarded:
            text = _as_utf8(value)
            forwarded[name] = f"{forwarded[name]}, {text}" if name in forwarded else text


def _as_utf8(value: str) -> str:
    return value if value.isascii() else value.encode("latin-1", "replace").decode(errors="replace")


def _has_key(headers: dict[str, str], key: _Secret) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return (scheme.lower() == "bearer" and key.matches(token.strip())) or key.matches(headers.get("x-api-key", ""))
