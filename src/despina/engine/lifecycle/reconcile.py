"""Decides what a load does to each version of a model, from what is wanted and what is there. It does no I/O."""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass


class Change(enum.Enum):
    """How a version's files and config differ from those that it was loaded from."""

    NONE = enum.auto()
    IN_PLACE = enum.auto()  # only the instances, which versions are served, or the rollout
    RELOAD = enum.auto()


class Hosting(enum.Enum):
    """Where a model runs, which limits what can be changed without a reload."""

    OWN_WORKERS = enum.auto()
    GROUP = enum.auto()  # its versions share their workers, so they load as one
    ENSEMBLE = enum.auto()  # it has no instances to change in place


@dataclass(frozen=True)
class ServingVersion:
    """The condition of a version that serves now."""

    change: Change
    is_broken: bool = False  # a worker of it is down, or a step of it was replaced


@dataclass(frozen=True)
class LoadPlan:
    """What a load does. Each version that is wanted, or serves now, is in exactly one of the four sets."""

    build: frozenset[int]  # beside the copy that serves, if there is one
    update_instances: frozenset[int]
    keep: frozenset[int]
    retire: frozenset[int]
    has_fallback: bool  # something serves now

    @property
    def changes_nothing(self) -> bool:
        return not (self.build or self.update_instances or self.retire)

    def takes_effect(self, has_failures: bool) -> bool:
        """Returns whether to switch to what was built. A model that serves changes wholly or not at all."""
        return not (has_failures and self.has_fallback)


def reconcile(wanted: Collection[int], serving: Mapping[int, ServingVersion], hosting: Hosting) -> LoadPlan:
    """Returns the plan that takes a model from the `serving` versions to the `wanted` ones, on their current files."""
    retire = frozenset(serving) - frozenset(wanted)
    healthy = {version: each.change for version, each in serving.items() if version in wanted and not each.is_broken}
    keep = frozenset(version for version, change in healthy.items() if change is Change.NONE)
    in_place = frozenset(version for version, change in healthy.items() if change is Change.IN_PLACE)
    if hosting is not Hosting.OWN_WORKERS:
        in_place = frozenset()
    if hosting is Hosting.GROUP and (retire or len(keep) < len(wanted)):
        keep = frozenset()
    return LoadPlan(frozenset(wanted) - keep - in_place, in_place, keep, retire, bool(serving))
