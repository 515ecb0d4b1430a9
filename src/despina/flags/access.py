"""The flags that say who may do what. No message quotes a value that may be a secret."""

import argparse
import os
import re
from dataclasses import replace

from despina.core.errors import listing, quote, suggestion
from despina.core.system.secret_variables import GRPC_RESTRICTIONS_VARIABLE, HTTP_RESTRICTIONS_VARIABLE, KEY_VARIABLE
from despina.engine.inference.access_rules import PortAccess, Restriction
from despina.engine.inference.context import Api
from despina.engine.inference.forwarding import matches_every_name
from despina.flags.parsing import boolean, flag_group
from despina.frontends.endpoint_options import EndpointOptions

_GRPC_PREFIX = "triton-grpc-protocol-"
_RESTRICTION = re.compile(r"([^:]+):([A-Za-z0-9_.-]+)=(.+)", re.DOTALL)
_APIS = [api.value for api in Api]
_SECOND_RULE = re.compile(rf"[\s,]({'|'.join(_APIS)}):[A-Za-z0-9_.-]+=")
_VARIABLES = {
    "--api-key": KEY_VARIABLE,
    "--http-restricted-api": HTTP_RESTRICTIONS_VARIABLE,
    "--grpc-restricted-protocol": GRPC_RESTRICTIONS_VARIABLE,
    "--openai-restricted-api": HTTP_RESTRICTIONS_VARIABLE,
}
# Ours for each API of Triton's OpenAI front end, whose `model-repository` includes GET /v1/models.
_OPENAI_APIS = {
    "inference": "inference",
    "model-repository": "model-repository,metadata",
    "metrics": "statistics",
    "health": "health",
}
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?/?")
_PORTS = {"http": 80, "https": 443}


def add_to(parser: argparse.ArgumentParser) -> None:
    add = flag_group(parser, "access")
    add("api-key", str, None, f"the key that all but health checks need (default: ${KEY_VARIABLE})", "KEY")
    text = f"APIs that need a header with a value, beside those in ${HTTP_RESTRICTIONS_VARIABLE}"
    add("http-restricted-api", str, [], text, "APIS:HEADER=VALUE")
    text = f"the same on gRPC, with ${GRPC_RESTRICTIONS_VARIABLE}; the header starts {_GRPC_PREFIX}"
    add("grpc-restricted-protocol", str, [], text, "APIS:HEADER=VALUE")
    parser.add_argument("--openai-restricted-api", nargs=3, action="append", default=[], help=argparse.SUPPRESS)
    for name in ("http", "grpc"):
        add(f"{name}-header-forward-pattern", str, "", "headers that reach the model as parameters", "REGEX")
    add("cors-origins", _parse_origins, [], "the web pages that may call, with commas, or * for all", "ORIGINS")
    add("allow-model-upload", boolean, False, "let a request to load a model bring its files, and so run any code")
    add("allow-client-shm", boolean, False, "let clients pass tensors in system shared memory")


def apply(flags: argparse.Namespace, endpoints: EndpointOptions, warnings: list[str]) -> EndpointOptions:
    """Returns `endpoints` with the API key, restrictions, CORS origins and header forwarding set. Raises ValueError."""
    key = os.environ.get(KEY_VARIABLE) if flags.api_key is None else flags.api_key
    if key is not None and not re.fullmatch(r"[!-~]+", key := key.strip()):
        source = KEY_VARIABLE if flags.api_key is None else "--api-key"
        raise ValueError(f"{source} must be printable ASCII without spaces, and not empty; leave it out for no key")
    # On every port, or /v2 and gRPC would be ways around them that Triton's OpenAI front end does not have.
    on_both = [_translate_openai_restriction(*each) for each in flags.openai_restricted_api]
    on_http = _read_restrictions("--http-restricted-api", flags.http_restricted_api + on_both, "")
    on_grpc = _read_restrictions("--grpc-restricted-protocol", flags.grpc_restricted_protocol + on_both, _GRPC_PREFIX)
    if endpoints.metrics and any("metrics" in apis.split(",") for apis, _, _ in flags.openai_restricted_api):
        warnings.append("--openai-restricted-api does not cover the metrics port; set --metrics-address=127.0.0.1")
    origins = frozenset(origin for listed in flags.cors_origins for origin in listed)
    if "*" in origins and not key:
        warnings.append("--cors-origins='*' lets any web page use this server; name the pages, or set --api-key too")
    if flags.allow_model_upload and not (key or on_http or on_grpc):
        warnings.append("--allow-model-upload lets whoever can reach this server run code on it; set --api-key too")
    if flags.allow_client_shm and not os.path.isdir("/dev/shm"):
        warnings.append("--allow-client-shm needs /dev/shm, which this system lacks; no region can be registered")
    http_pattern = _compile_pattern("--http-header-forward-pattern", flags.http_header_forward_pattern)
    grpc_pattern = _compile_pattern("--grpc-header-forward-pattern", flags.grpc_header_forward_pattern)
    if any(pattern and matches_every_name(pattern) for pattern in (http_pattern, grpc_pattern)):
        warnings.append(
            "a header forward pattern matches every name, so a client's own parameter can pass for a header whose name "
            "has no '-'; name the headers that models rely on, as in '^x-user-'"
        )
    http_access, grpc_access = PortAccess(on_http, http_pattern, origins), PortAccess(on_grpc, grpc_pattern)
    return replace(endpoints, api_key=key or "", http_access=http_access, grpc_access=grpc_access)


def secret_flags(flags: argparse.Namespace) -> dict[str, str]:
    """Returns the given flags that hold a secret, each with the environment variable that can take its place."""
    return {flag: variable for flag, variable in _VARIABLES.items() if getattr(flags, flag[2:].replace("-", "_"))}


def _translate_openai_restriction(apis: str, header: str, value: str) -> str:
    """Returns a restriction of --openai-restricted-api as --http-restricted-api spells it."""
    match = _RESTRICTION.fullmatch(f"{apis}:{header}={value}")
    if not (match and match[2] == header and _OPENAI_APIS.keys() >= set(apis.split(","))):
        raise ValueError(f"--openai-restricted-api takes APIS HEADER VALUE; its APIs are {listing(_OPENAI_APIS)}")
    return f"{','.join(_OPENAI_APIS[name] for name in apis.split(','))}:{header}={value}"


def _read_restrictions(flag: str, texts: list[str], prefix: str) -> tuple[Restriction, ...]:
    """Parses the API restrictions of a flag and of its environment variable. `prefix` goes before each header name."""
    given = [(flag, text) for text in texts]
    variable = _VARIABLES[flag]
    if variable in os.environ:
        rules = [rule for text in re.split(r"[;\n]", os.environ[variable]) if (rule := text.strip())]
        if not rules:  # such as from a secret that could not be read
            raise ValueError(f"{variable} is empty; leave it out for no restriction")
        if any(_SECOND_RULE.search(rule.partition("=")[2]) for rule in rules):  # or its APIs would stay open
            raise ValueError(f"{variable}: put ';' or a line break between two restrictions")
        given += [(variable, rule) for rule in rules]
    restrictions: list[Restriction] = []
    for source, text in given:
        match = _RESTRICTION.fullmatch(text)
        if not match:
            raise ValueError(f"{source} takes APIS:HEADER=VALUE, such as model-repository,logging:admin-key=SECRET")
        for name in (names := match[1].split(",")):
            if name not in _APIS:  # not quoted, since it may be a misplaced secret
                raise ValueError(f"{source} names an unknown API{suggestion(name, _APIS)}; there are {listing(_APIS)}")
            if any(Api(name) in earlier.apis for earlier in restrictions):
                raise ValueError(f"{quote(name)} is restricted twice; name each API once in {flag} and {variable}")
        restrictions.append(Restriction(frozenset(map(Api, names)), prefix + match[2].lower(), match[3]))
    return tuple(restrictions)


def _parse_origins(text: str) -> list[str]:
    """Parses a list of CORS origins, and returns each as a browser writes it in the Origin header."""
    origins = []
    for given in re.split(r"[\s,]+", text.strip(" ,")):
        match = _ORIGIN.fullmatch(given.lower())
        if given != "*" and not (match and int(match[3] or 0) <= 65535):
            expected = "* or origins such as https://app.example.com,http://localhost:3000, with no path or wildcard"
            raise argparse.ArgumentTypeError(f"expected {expected}, got {quote(given)}")
        if match:
            port = int(match[3]) if match[3] else None
            given = f"{match[1]}://{match[2]}" + ("" if port in (None, _PORTS.get(match[1])) else f":{port}")
        origins.append(given)
    return origins


def _compile_pattern(flag: str, text: str) -> re.Pattern[str] | None:
    """Compiles a header forward pattern to ignore case, dropping RE2's leading (?-i): it is tried on lowered names."""
    try:
        return re.compile(text.removeprefix("(?-i)"), re.IGNORECASE) if text else None
    except re.error as error:
        raise ValueError(f"{flag} is not a regular expression: {error}") from None
