"""Checks a rollout against the model's versions and the rest of its config."""

from pathlib import Path

from despina.core.errors import listing
from despina.core.parameters import SHADOW_TOLERANCE, SHADOW_VERSION, VERSION_WEIGHTS, WORKER_GROUP
from despina.core.rollout import RolloutConfig
from despina.repository.config.checks.ensembles import is_ensemble
from despina.repository.config.faults import Report
from despina.repository.config.fields import MapKey
from despina.repository.layout import versions_in
from despina.schema import ConfigMessage


def set_default_version_policy(config: ConfigMessage, model: Path) -> None:
    """Gives a config without a version_policy the newest version, or the versions of its rollout."""
    if config.HasField("version_policy"):
        return
    rollout, present = _rollout_of(config), versions_in(model)
    wanted = {*rollout.weights, *rollout.shares_among(present), rollout.shadow} if rollout else set()
    if versions := [version for version in present if version in wanted]:
        config.version_policy.specific.versions.extend(versions)
    else:
        config.version_policy.latest.num_versions = 1


def check_rollout(config: ConfigMessage, model: Path, versions: tuple[int, ...], report: Report) -> None:
    """Reports a rollout that names a version which is not served, or that this kind of model cannot have."""

    def fault(key: str, text: str) -> None:
        report.fault(("parameters", MapKey(key)), f"{key} {text}")

    rollout = _rollout_of(config)
    if SHADOW_TOLERANCE in config.parameters and SHADOW_VERSION not in config.parameters:
        report.warn(("parameters", MapKey(SHADOW_TOLERANCE)), f"{SHADOW_TOLERANCE} has no effect; add {SHADOW_VERSION}")
    if not (rollout and versions):
        return
    first = VERSION_WEIGHTS if rollout.weights else SHADOW_VERSION
    if is_ensemble(config):
        return fault(first, "is not for an ensemble, whose versions all have the same steps; set it on a step's model")
    if WORKER_GROUP in config.parameters and config.parameters[WORKER_GROUP].string_value:
        return fault(first, f"cannot go with {WORKER_GROUP}, whose models call each other directly; remove one")
    present = versions_in(model)
    named = [(VERSION_WEIGHTS, version) for version, weight in rollout.weights.items() if weight]
    for key, version in named + ([] if rollout.shadow is None else [(SHADOW_VERSION, rollout.shadow)]):
        if version not in present:
            fault(key, f"names version {version}, which has no folder; choose from {listing(present)}")
        elif version not in versions:
            fault(key, f"names version {version}, which version_policy leaves out; add it there, or remove the policy")
    if rollout.shadow is None:
        return
    if rollout.weights.get(rollout.shadow):
        fault(SHADOW_VERSION, f"names a version that has a weight in {VERSION_WEIGHTS}; remove it from one of the two")
    elif versions == (rollout.shadow,):
        fault(SHADOW_VERSION, "names the only version that is served, so none would answer; serve another beside it")
    elif any(group.rate_limiter.resources for group in config.instance_group):
        fault(SHADOW_VERSION, "cannot go with a rate limiter's resources, which its copies would hold; remove one")


def _rollout_of(config: ConfigMessage) -> RolloutConfig | None:
    try:
        return RolloutConfig.from_parameters({key: value.string_value for key, value in config.parameters.items()})
    except ValueError:  # `check_parameters` reports it
        return None
