"""The models of the repositories: finding them, and why those that failed did."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from despina.core.errors import Code, ServingError, invalid, quote, suggestion
from despina.engine.model import Model


@dataclass
class Entry:
    """What is known of one name. With nothing in it, the model was not asked to load."""

    versions: dict[int, Model] = field(default_factory=dict)
    failures: dict[int | None, str] = field(default_factory=dict)  # None: before its versions were known


class Catalog:
    """Read by all; written by the loader."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}

    def models(self) -> Iterator[Model]:
        for entry in self.entries.values():
            yield from (entry.versions[version] for version in sorted(entry.versions))

    def find(self, name: str, version: str) -> Model:
        """The model that is serving under that name. An empty version means the highest."""
        number = _version_number(version)
        entry = self.entries.get(name)
        unknown = f"Request for unknown model: {quote(name)}"
        if entry is None:
            raise ServingError(Code.NOT_FOUND, f"{unknown} is not found{suggestion(name, self.entries)}")
        if model := entry.versions.get(max(entry.versions, default=0) if number is None else number):
            return model
        if number is not None and number in entry.failures:
            raise ServingError(
                Code.UNAVAILABLE, f"{unknown} version {number} is not at ready state: {entry.failures[number]}"
            )
        if entry.versions:
            served = ", ".join(map(str, sorted(entry.versions)))
            raise ServingError(Code.NOT_FOUND, f"{unknown} version {number} is not found; it serves {served}")
        reason = next(iter(entry.failures.values()), "it is not loaded; name it with --load-model")
        raise ServingError(Code.NOT_FOUND, f"{unknown} has no available versions: {reason}")


def _version_number(version: str) -> int | None:
    if version in ("", "-1"):
        return None
    if not (version.isascii() and version.isdigit() and len(version) < 19):
        raise invalid(f"invalid model version {quote(version)}: expected a whole number, or nothing for the newest")
    return int(version)
