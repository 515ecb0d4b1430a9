"""Chooses the version for each request that names none."""

import bisect
import itertools
import zlib
from collections.abc import Mapping

from despina.core.errors import invalid
from despina.core.memo import Memo
from despina.core.parameters import VERSION_WEIGHTS
from despina.core.requests import RequestHeader, RequestParameters
from despina.core.rollout import RolloutConfig
from despina.engine.dispatch.sequence import SequenceDispatcher
from despina.engine.inference.validation import ValidatedRequest, validate
from despina.engine.models.model import LoadedModel
from despina.engine.rollout.shadow import Shadow

# Its multiples spread evenly and never repeat, so each version gets its share of any short run of requests, and of
# each client's, even where the clients take strict turns.
_GOLDEN_RATIO = 0.6180339887498949


class Rollout:
    """A model's rollout over the versions that serve now. The Loader makes a new one whenever either changes."""

    def __init__(self, config: RolloutConfig, versions: Mapping[int, LoadedModel]) -> None:
        self.config = config
        self.shadow = config.shadow
        self.weights = config.shares_among(versions)
        self._models = [versions[version] for version in self.weights]
        self._bounds = list(itertools.accumulate(self.weights.values()))[:-1]
        self._position = 0.0
        self._validated: Memo[tuple[RequestHeader, int], ValidatedRequest] = Memo()
        # It stands for the model where one version has to: in metadata, and as an ensemble's step.
        self.main = max(self._models, key=lambda model: (self.weights[model.version], model.version), default=None)
        self.shadow_model = shadow = None if config.shadow is None else versions.get(config.shadow)
        self._copies = shadow and Shadow(shadow, self._models, config.tolerance)

    def choose(self, parameters: RequestParameters) -> LoadedModel:
        """Returns the version for a request. One with no instance up is passed over."""
        id = parameters.correlation_id
        if id and (holder := next((model for model in self._models if model.holds_sequence(id)), None)):
            return holder
        if parameters.continues_sequence and (loser := self._last_to_lose(id)):  # only it can say what happened
            return loser
        if id and not self._models[0].definition.config.has_sequences:  # nothing remembers it, so the id decides
            position = zlib.crc32(str(id).encode(errors="replace")) * _GOLDEN_RATIO % 1
        else:
            position = self._position = (self._position + _GOLDEN_RATIO) % 1
        model = self._models[bisect.bisect(self._bounds, position)]
        if model.is_up:
            return model
        return max(self._models, key=lambda other: (other.is_up, self.weights[other.version]))

    def validate(self, header: RequestHeader, model: LoadedModel) -> ValidatedRequest:
        """Validates a header for one of the serving versions, once. Raises ServingError."""
        if known := self._validated.get((header, model.version)):
            return known
        validated = validate(header, model)
        validated.make_copy = self._copies.watch if self._copies else None
        return self._validated.remember((header, model.version), validated, len(validated.work_header))

    def close(self) -> None:
        """Stops copying to the shadow. Versions are still chosen."""
        if self._copies:
            self._copies.close()

    def _last_to_lose(self, id: int | str) -> LoadedModel | None:
        """Returns the version on which this sequence last expired or was lost, if any remembers that."""
        lost = {
            model.dispatcher.lost_sequence_ns(id): model
            for model in self._models
            if isinstance(model.dispatcher, SequenceDispatcher)
        }
        return lost[when_ns] if (when_ns := max(lost, default=0)) else None


def require_same_interface(config: RolloutConfig, versions: Mapping[int, LoadedModel]) -> None:
    """Checks that the versions which share requests all take and give the same tensors. Raises ServingError."""
    for first, second in itertools.pairwise(versions[version] for version in config.shares_among(versions)):
        ours, theirs = _interface_of(first), _interface_of(second)
        if differing := next((part for part in {**ours, **theirs} if ours.get(part) != theirs.get(part)), None):
            problem = f"versions {first.version} and {second.version} differ in {differing}"
            fix = f"make them alike, or remove one from {VERSION_WEIGHTS} and have its clients name it"
            raise invalid(f"{problem}, so they cannot share requests; {fix}")


def _interface_of(model: LoadedModel) -> dict[str, object]:
    signature = model.signature
    parts: dict[str, object] = {"max_batch_size": signature.max_batch_size, "being decoupled": model.decoupled}
    for kind, tensors in (("input", signature.inputs), ("output", signature.outputs)):
        parts |= {f"the {kind} '{name}'": (t.datatype, t.client_shape, t.optional) for name, t in tensors.items()}
    return parts
