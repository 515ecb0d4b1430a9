"""The response cache's options, from the --cache-config flags."""

import os
import re
from collections.abc import Sequence
from typing import Any

from despina.core.errors import listing, quote
from despina.core.spelling import spelling_hint
from despina.engine.options import LocalCacheOptions, RedisOptions
from despina.flags.parsing import boolean, errors_prefixed, integer

_REDIS_NUMBERS = {
    "port": (1, 65535),
    "db": (0, 2**31 - 1),
    "connect_timeout": (0, 2**31 - 1),
    "socket_timeout": (0, 2**31 - 1),
    "wait_timeout": (0, 2**31 - 1),
    "pool_size": (1, 1024),
}
_REDIS_TEXTS = ("host", "user", "password", "cert", "key", "cacert", "cacert_dir")
_KEYS = {"local": ("size",), "redis": (*_REDIS_NUMBERS, *_REDIS_TEXTS, "tls_enabled", "sni")}
_ENVIRONMENT = {"user": "TRITONCACHE_REDIS_USERNAME", "password": "TRITONCACHE_REDIS_PASSWORD"}


def cache_options(
    given: Sequence[str], byte_size: int | None, warnings: list[str]
) -> LocalCacheOptions | RedisOptions | None:
    """Returns the cache's options, or None for no cache. A ValueError never quotes a setting that may be a password."""
    if byte_size is not None:
        if given:
            raise ValueError("--response-cache-byte-size is the old spelling of --cache-config; give only one of them")
        return LocalCacheOptions(byte_size) if byte_size else None
    caches: dict[str, dict[str, str]] = {}
    for text in given:
        match = re.fullmatch(r"([^,=]+),([^=]+)=(.*)", text, re.DOTALL)
        if not match:
            raise ValueError("--cache-config: expected CACHE,KEY=VALUE, such as local,size=104857600")
        cache, key, value = match.groups()
        if cache not in _KEYS:
            raise ValueError(f"--cache-config: there is no cache {quote(cache)}; choose from {listing(_KEYS)}")
        if key not in _KEYS[cache]:
            warnings.append(f"--cache-config: {cache} has no setting {quote(key)}{spelling_hint(key, _KEYS[cache])}")
        caches.setdefault(cache, {})[key] = value
    if len(caches) > 1:
        raise ValueError("--cache-config: only one cache can be used; choose local or redis")
    if "local" in caches:
        size = _required_integer("local", "size", caches["local"], 0, 2**63 - 1)
        return LocalCacheOptions(size) if size else None
    return _redis_options(caches["redis"], warnings) if caches else None


def _redis_options(given: dict[str, str], warnings: list[str]) -> RedisOptions:
    if not given.get("host"):
        raise ValueError("--cache-config=redis,host=HOST is required")
    settings: dict[str, Any] = {key: given[key] for key in _REDIS_TEXTS if key in given}
    settings |= {key: os.environ[name] for key, name in _ENVIRONMENT.items() if os.environ.get(name)}
    for key, limits in _REDIS_NUMBERS.items():
        # To Triton a timeout of 0 means for ever. Here it means the default: a slow Redis must not stop serving.
        if (key in given or key == "port") and (number := _required_integer("redis", key, given, *limits)):
            settings[key] = number
    with errors_prefixed("--cache-config=redis,tls_enabled"):
        tls = boolean(given.get("tls_enabled", "false").lower())
    if given.get("sni", given["host"]) != given["host"]:
        warnings.append("--cache-config=redis,sni has no effect: the certificate is checked against redis,host")
    return RedisOptions(**settings, tls_enabled=tls)


def _required_integer(cache: str, key: str, given: dict[str, str], lowest: int, highest: int) -> int:
    if key not in given:
        raise ValueError(f"--cache-config={cache},{key}=N is required")
    with errors_prefixed(f"--cache-config={cache},{key}"):
        return integer(lowest, highest)(given[key])
