"""What one model version has done, counted as Triton counts it."""

import enum
import struct
import time
from typing import Any, Final

import numpy as np

from despina.core.compilation import mypyc_attr
from despina.core.config import ModelConfig
from despina.core.errors import abridged
from despina.engine.options import MetricsOptions
from despina.engine.stats.buckets import FIRST_RESPONSE_MS
from despina.engine.stats.distributions import Values
from despina.engine.stats.response_statistics import ResponseStatistics
from despina.engine.stats.shadow_counts import ShadowCounts
from despina.engine.stats.totals import STAGES, Totals

# Fewer, and NumPy's cost for a call shows in each request. More, and a fold holds up the event loop.
_JOURNAL_ENTRIES: Final = 1024
_MOST_ARRIVALS: Final = 4096
_LONGEST_FAILURE_MESSAGE: Final = 1000
_BATCH_FIELDS: Final = 8  # rows, successes, when it was sent, came back and was answered, and each stage's time
_SINGLE_FIELDS: Final = 3  # of an ensemble's request, or of a cache hit
_pack_batch: Final = struct.Struct(f"{_BATCH_FIELDS}q").pack
_pack_single: Final = struct.Struct(f"{_SINGLE_FIELDS}q").pack
_unpack_field: Final = struct.Struct("q").unpack_from


class FailureReason(enum.Enum):
    """Why a request failed, as Triton's failure metric labels it."""

    REJECTED = enum.auto()  # by a queue policy
    CANCELED = enum.auto()
    BACKEND = enum.auto()
    OTHER = enum.auto()


class RefusalReason(enum.Enum):
    """The limit that made a request fail as REJECTED."""

    DEADLINE = "deadline"
    MAX_QUEUE_SECONDS = "max_queue_seconds"
    MAX_QUEUE_SIZE = "max_queue_size"
    TIMEOUT = "timeout"
    MAX_PENDING_BYTES = "max_pending_bytes"


@mypyc_attr(weakrefs=True)
class Statistics:
    """The counts and times, in nanoseconds, of a model version's requests. Each is charged its batch's whole time.

    A success is only written to a journal. That is folded into the totals when it is full, and when they are read.
    """

    def __init__(self, config: ModelConfig | None = None, options: MetricsOptions | None = None) -> None:
        self.failures = dict.fromkeys(FailureReason, 0)
        self.refusals = dict.fromkeys(RefusalReason, 0)
        self.restarts = 0  # of workers
        self.has_cache = False
        self.shadow = ShadowCounts()
        self.last_failure_ns = 0
        self.last_failure_reason = FailureReason.OTHER
        self.last_failure_message = ""  # may quote a client's data
        self._failure_ns = 0
        self._totals = Totals(config or ModelConfig(), with_summaries=bool(options and options.summary_latencies))
        self.timings = self._totals.timings  # complete only after `totals`
        self.responses = ResponseStatistics(self._totals.histograms[FIRST_RESPONSE_MS])
        self._batches: list[bytes] = []
        self._arrivals: list[int] = []  # of the successes of `_batches`
        self._ensembles: list[bytes] = []
        self._hits: list[bytes] = []

    @property
    def ended_requests(self) -> int:
        return self.totals().successes + sum(self.failures.values())

    @property
    def last_ended_ns(self) -> int:
        """When the latest request ended. It reads the journals' last entries, which is far cheaper than a fold."""
        last_ns = max(self._totals.last_ns, self.last_failure_ns)
        for journal, field in ((self._batches, 4), (self._ensembles, 2), (self._hits, 2)):
            if journal:
                last_ns = max(last_ns, _unpack_field(journal[-1], 8 * field)[0])
        return last_ns

    def totals(self) -> Totals:
        """Folds in the journals, and returns totals that are up to date until the next request is counted."""
        if self._batches:
            self._fold_batches()
        if self._ensembles:
            self._fold_ensembles()
        if self._hits:
            self._fold_hits()
        return self._totals

    def count_batch(
        self, rows: int, arrivals: list[int], sent_ns: int, now_ns: int, stages_ns: tuple[int, ...], back_ns: int = 0
    ) -> None:
        """Counts a batch, and the requests in it that succeeded, which arrived at `arrivals`.

        `back_ns` is when its results came from the worker, if before now. With no `rows`, only the requests count.
        """
        input_ns, infer_ns, output_ns = stages_ns
        entry = _pack_batch(rows, len(arrivals), sent_ns, back_ns or now_ns, now_ns, input_ns, infer_ns, output_ns)
        self._batches.append(entry)
        self._arrivals += arrivals
        if len(self._batches) >= _JOURNAL_ENTRIES or len(self._arrivals) >= _MOST_ARRIVALS:
            self._fold_batches()

    def count_stream(self, arrival_ns: int, sent_ns: int, now_ns: int) -> None:
        """Counts a request that its response sender has ended. Its rows were counted with its batch."""
        self.count_batch(0, [arrival_ns], sent_ns, now_ns, (0, now_ns - sent_ns, 0))

    def count_ensemble(self, rows: int, arrival_ns: int, now_ns: int) -> None:
        """Counts an ensemble's request as a batch of its own, with all its time as compute time."""
        self._ensembles.append(_pack_single(rows, arrival_ns, now_ns))
        if len(self._ensembles) >= _JOURNAL_ENTRIES:
            self._fold_ensembles()

    def count_direct(self, rows: int, count: int, total_ns: int, infer_ns: int) -> None:
        """Counts `count` direct calls within a worker group, each as a batch of `rows` rows."""
        if count:
            totals, stages_ns = self._totals, [total_ns - infer_ns, infer_ns, 0]
            totals.successes += count
            totals.last_ns = now_ns = time.monotonic_ns()
            totals.add_at_mean(count, now_ns, request=total_ns, queue=0, **dict(zip(STAGES, stages_ns, strict=True)))
            totals.add_executions(rows, count, stages_ns)

    def count_cache_hit(self, arrival_ns: int, lookup_ns: int, now_ns: int) -> None:
        """Counts a success that the cache answered, without rows or an execution."""
        self._hits.append(_pack_single(arrival_ns, lookup_ns, now_ns))
        if len(self._hits) >= _JOURNAL_ENTRIES:
            self._fold_hits()

    def count_cache_miss(self, lookup_and_insertion_ns: int) -> None:
        """Counts the cache's time for a request that missed and then succeeded. Its batch counts the rest."""
        totals = self._totals
        totals.cache_misses += 1
        totals.ns["cache_miss"] += lookup_and_insertion_ns
        if totals.summaries:
            totals.summaries["cache_miss"].add(lookup_and_insertion_ns, time.monotonic_ns())

    def count_failure(self, reason: FailureReason, duration_ns: int, message: str = "") -> None:
        self.failures[reason] += 1
        self._failure_ns += duration_ns
        self.last_failure_ns, self.last_failure_reason = time.monotonic_ns(), reason
        self.last_failure_message = abridged(message, _LONGEST_FAILURE_MESSAGE)

    def report(self) -> dict[str, Any]:
        """Returns the statistics in the form of Triton's statistics extension."""
        totals = self.totals()
        computed = totals.successes - totals.cache_hits
        last_ms = (time.time_ns() - time.monotonic_ns() + totals.last_ns) // 1_000_000 if totals.last_ns else 0
        return {
            "last_inference": last_ms,
            "inference_count": totals.rows,
            "execution_count": totals.executions,
            "inference_stats": {
                "success": _duration(totals.successes, totals.ns["request"]),
                "fail": _duration(sum(self.failures.values()), self._failure_ns),
                "queue": _duration(totals.successes, totals.ns["queue"]),
                **{stage: _duration(computed, totals.ns[stage]) for stage in STAGES},
                "cache_hit": _duration(totals.cache_hits, totals.ns["cache_hit"]),
                "cache_miss": _duration(totals.cache_misses, totals.ns["cache_miss"]),
            },
            "response_stats": self.responses.report(),
            "batch_stats": [
                {"batch_size": rows, **{stage: _duration(count, ns) for stage, ns in zip(STAGES, times, strict=True)}}
                for rows, (count, *times) in sorted(totals.batches.items())
            ],
            "memory_usage": [],
        }

    def _fold_batches(self) -> None:
        fields = _drain_journal(self._batches, _BATCH_FIELDS)
        arrivals = np.frombuffer(struct.Struct(f"{len(self._arrivals)}q").pack(*self._arrivals), np.int64)
        self._arrivals.clear()
        rows, successes, sent, backs, ends = fields[:5]
        self.timings.sending_ns += int((ends - backs) @ successes)
        self.timings.occupied_ns += int((backs - sent) @ (rows > 0))
        self._totals.add_batches(rows, fields[5:])
        self._totals.add_batch_phases(successes, ends, **dict(zip(STAGES, fields[5:], strict=True)))
        sent, ends = sent.repeat(successes), ends.repeat(successes)
        self._totals.add_requests(ends, request=ends - arrivals, queue=sent - arrivals)

    def _fold_ensembles(self) -> None:
        rows, arrivals, ends = _drain_journal(self._ensembles, _SINGLE_FIELDS)
        stages = np.zeros((len(STAGES), len(rows)), np.int64)
        stages[1] = ends - arrivals
        self._totals.add_batches(rows, stages)
        self._totals.add_requests(ends, request=stages[1], queue=stages[0], **dict(zip(STAGES, stages, strict=True)))

    def _fold_hits(self) -> None:
        arrivals, lookups, ends = _drain_journal(self._hits, _SINGLE_FIELDS)
        self._totals.cache_hits += len(ends)
        self._totals.add_requests(ends, request=ends - arrivals, queue=np.zeros_like(ends), cache_hit=lookups)


def _drain_journal(journal: list[bytes], fields: int) -> Values:
    """Empties the journal into an array with a row for each field."""
    entries = np.frombuffer(b"".join(journal), np.int64)
    journal.clear()
    return entries.reshape(-1, fields).T


def _duration(count: int, ns: int) -> dict[str, int]:
    return {"count": count, "ns": ns}
