"""Checks what a config asks of the server itself: the response cache, the rate limiter, histograms and memory."""

from collections.abc import Iterable

from despina.core.errors import ServingError
from despina.engine.dispatch.rate_limits import RateLimits
from despina.engine.on_demand.estimates import version_bytes
from despina.engine.options import EngineOptions
from despina.engine.stats.buckets import make_histograms
from despina.repository.fingerprints import take_snapshot
from despina.tools.check.checked_model import CheckedModel
from despina.tools.check.logged import logged_warnings

_GIVE_FLAG = "give that flag to both serve and check, or remove"


def check_server_features(models: Iterable[CheckedModel], server: EngineOptions) -> None:
    """Reports what a server with these options would say as it loads the models. Call it once ensembles are checked."""
    rate_limits = RateLimits(server.rate_limit, server.rate_limit_resources)
    for checked in models:
        if checked.draft:
            _check_cache(checked, server)
            _check_rate_limiter(checked, rate_limits)
            _check_memory(checked, server.model_memory_limit)
            with logged_warnings() as warnings:
                make_histograms(checked.draft.config)
            checked.findings.warning(*(checked.fault_at(("model_metrics",), _unnamed(each)) for each in warnings))


def _check_cache(checked: CheckedModel, server: EngineOptions) -> None:
    assert checked.draft
    if not checked.draft.config.is_cached:
        return
    if not server.cache:
        text = f"without --cache-config, such as local,size=104857600; {_GIVE_FLAG} response_cache"
    elif checked.draft.is_ensemble and any(model.decoupled for model in checked.versions.values()):
        text = "on a model that streams; remove it"
    else:
        return
    checked.findings.warning(checked.fault_at(("response_cache",), f"response_cache has no effect {text}"))


def _check_memory(checked: CheckedModel, limit: int) -> None:
    assert checked.draft
    if limit:
        files = take_snapshot(checked.draft.path)
        size = max((version_bytes(checked.draft, files, version) for version in checked.draft.versions), default=0)
        if size > limit:
            text = f"it cannot fit: its files have {size} bytes, and --model-memory-limit is {limit}; raise that limit"
            checked.findings.error(checked.fault_at((), text))


def _check_rate_limiter(checked: CheckedModel, rate_limits: RateLimits) -> None:
    assert checked.draft
    with logged_warnings() as warnings:
        try:
            rate_limits.make_gate(checked.draft.config)
        except ServingError as error:
            checked.findings.error(checked.fault_at(("instance_group",), error.message))
    for warning in warnings:
        text = f"{_unnamed(warning)}; {_GIVE_FLAG} rate_limiter"
        checked.findings.warning(checked.fault_at(("instance_group",), text))


def _unnamed(warning: str) -> str:
    """Removes "model 'NAME': " from the start of a warning."""
    return warning.partition("': ")[2]
