"""The config parameters of a rollout: how requests are shared among a model's versions, and which gets a copy."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from despina.core.parameters import SHADOW_TOLERANCE, SHADOW_VERSION, VERSION_WEIGHTS

_DEFAULT_TOLERANCE = 1e-4
_VERSION = "[0-9]{1,18}"
_ENTRY = re.compile(rf"\s*({_VERSION})\s*:\s*([0-9]{{1,18}}(?:\.[0-9]*)?|\.[0-9]+)\s*%?\s*")


@dataclass(frozen=True)
class RolloutConfig:
    """A model's `version_weights`, `shadow_version` and `shadow_tolerance`."""

    weights: Mapping[int, float]  # by version; empty if the newest that is not the shadow gets all
    shadow: int | None
    tolerance: float

    @staticmethod
    def from_parameters(parameters: Mapping[str, str]) -> "RolloutConfig | None":
        """Returns None for a model without a rollout. Raises ValueError, unless the config has been checked."""
        weights = parse_weights(parameters.get(VERSION_WEIGHTS, ""))
        shadow = parse_shadow(parameters.get(SHADOW_VERSION, ""))
        tolerance = parse_tolerance(parameters.get(SHADOW_TOLERANCE, ""))
        return RolloutConfig(weights, shadow, tolerance) if weights or shadow is not None else None

    def shares_among(self, versions: Collection[int]) -> dict[int, float]:
        """Returns the share from 0 to 1 of each of these versions that takes requests. Empty if none may."""
        newest = sorted(set(versions) - {self.shadow})[-1:]
        weights = {v: weight for v, weight in (self.weights or dict.fromkeys(newest, 1.0)).items() if v in versions}
        return {version: weight / sum(weights.values()) for version, weight in weights.items() if weight}


def parse_weights(text: str) -> dict[int, float]:
    """Parses "1:90,2:10". Raises ValueError."""
    weights: dict[int, float] = {}
    for entry in filter(str.strip, text.split(",")):
        if not (match := _ENTRY.fullmatch(entry)):
            raise ValueError('expected VERSION:WEIGHT for each version, with commas between, such as "1:90,2:10"')
        if int(match[1]) in weights:
            raise ValueError(f"version {int(match[1])} is there twice; give it one weight")
        weights[int(match[1])] = float(match[2])
    if weights and not any(weights.values()):
        raise ValueError("every weight is 0; give one version more")
    return weights


def parse_shadow(text: str) -> int | None:
    if text.strip() and not re.fullmatch(_VERSION, text.strip()):
        raise ValueError('expected the number of one version, such as "3"')
    return int(text) if text.strip() else None


def parse_tolerance(text: str) -> float:
    try:
        tolerance = float(text.strip() or _DEFAULT_TOLERANCE)
    except ValueError:
        tolerance = math.nan
    if not 0 <= tolerance < math.inf:
        raise ValueError("expected a number of 0 or more, such as 0.01")
    return tolerance
