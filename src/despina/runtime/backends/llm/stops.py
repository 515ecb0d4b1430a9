"""Finds stop strings. The server uses this too, so it imports no framework."""

from collections.abc import Sequence


class StopFinder:
    """A finder of stop strings in streamed text. It holds back any ending that may turn out to begin one."""

    def __init__(self, stops: Sequence[str], includes_stop: bool) -> None:
        self._stops = stops
        self._includes_stop = includes_stop
        self._held = ""
        self.found: str | None = None

    def add(self, text: str, may_stop: bool = True) -> str:
        """Adds text, and returns what is safe to send. At a stop string it sets `found`, and drops what follows."""
        if not self._stops:
            return text
        text = self._held + text
        hits = [(at + len(stop), at, stop) for stop in self._stops if may_stop and (at := text.find(stop)) >= 0]
        if hits:
            end, start, self.found = min(hits)
            self._held = ""
            return text[: end if self._includes_stop else start]
        safe = next((at for at in range(len(text)) if self._may_begin_stop(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _may_begin_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) and stop != ending for stop in self._stops)
