"""Makes a result of a job's windows, and judges how far it can be trusted."""

from collections.abc import Sequence

from despina.tools.perf.options import Job, Rate, Timing
from despina.tools.perf.results import Latency, Measurement, ServerTime, Window
from despina.tools.perf.tally import Tally, agree, joined

SATURATED = 0.85  # of the client's time
_NOTICEABLE_DELAY = 0.2  # of the mean latency
_ORDINARY_DELAY = 0.0005  # seconds; no timer wakes a process on the dot
_KEPT_UP = 0.95
_STRAGGLERS = 3  # in flight when the last window ended, and not when the first began


def is_stable(job: Job, timing: Timing, windows: Sequence[Window]) -> bool:
    # The number of Poisson arrivals differs between windows, however steady the server is.
    return agree(windows, timing.tolerance, in_throughput=not (isinstance(job.load, Rate) and job.load.poisson))


def conclude(
    job: Job,
    timing: Timing,
    tallies: Sequence[Tally],
    windows: Sequence[Window],
    *,
    all_errors: int,
    first_error: str | None,
    streams: bool,
    server: ServerTime | None,
) -> Measurement:
    """`tallies` are those that the result is made of."""
    tally = joined(tallies)
    latency, send_delay = Latency.of(tally.latencies), Latency.of(tally.send_delays)
    busy = min(1.0, (tally.cpu + tally.starved) / tally.seconds)
    is_late = bool(latency and send_delay and send_delay.mean > max(_ORDINARY_DELAY, _NOTICEABLE_DELAY * latency.mean))
    return Measurement(
        model=job.model,
        load=job.load,
        batch_size=job.inputs.batch_size,
        seconds=tally.seconds,
        requests=len(tally.latencies),
        throughput=len(tally.latencies) * job.inputs.batch_size / tally.seconds,
        latency=latency,
        errors=tally.errors,
        first_error=first_error,
        stable=is_stable(job, timing, windows),
        client_bound=latency is not None and (busy >= SATURATED or is_late),
        client_busy=busy,
        client_cpu=tally.cpu / max(1, tally.ended),
        server=server,
        windows=tuple(windows),
        other_errors=all_errors - tally.errors,
        kept_up=tally.ended + _STRAGGLERS >= _KEPT_UP * tally.fell_due,
        send_delay=send_delay,
        responses=tally.responses if streams else None,
        first_response=Latency.of(tally.first_responses),
        between_responses=Latency.of(tally.gaps),
    )
