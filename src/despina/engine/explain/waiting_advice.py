"""Advice rules for a Python model whose instances are occupied by batches that mostly wait."""

from collections.abc import Iterator

from despina.core.durations import format_duration
from despina.core.errors import listing
from despina.core.parameters import MAX_CONCURRENT_BATCHES, MOST_CONCURRENT_BATCHES
from despina.engine.explain.case import BUSY, LITTLE_CPU, MOST, Advice, AdviceCase, Needs, parameter_pbtxt, power_of_two
from despina.engine.explain.window import CalleeUse
from despina.repository.config.proposals import can_have
from despina.scheduling.dynamic_batching.close_reasons import SHAPES

_MOSTLY_CALLS = 0.6  # of a batch's time
_SATURATED = 0.8
_MOST_GROWTH = 32  # in one step
_SHORTEST_BLOCK_SECONDS = 0.002  # anything shorter is lost in the trip to the worker


def advise_concurrent_batches(case: AdviceCase) -> Iterator[Advice]:
    """Advises max_concurrent_batches, or a higher one, where requests queue for batches that mostly wait."""
    config, now = case.config, case.config.max_concurrent_batches
    if not (case.backlog and case.busy_share >= (_SATURATED if now > 1 else BUSY)) or _blocks_its_loop(case):
        return
    # Without the parameter, an async model that streams has no limit at all.
    is_unlimited = config.is_decoupled and MAX_CONCURRENT_BATCHES not in config.parameters
    if case.is_stacked or is_unlimited or not can_have(config, MAX_CONCURRENT_BATCHES, "2"):
        return
    waits, unbatched = _describe_waits(case), _callees_to_batch(case)
    growth = min(case.requests_per_slot, _MOST_GROWTH)
    count = min(power_of_two(now * growth), MOST_CONCURRENT_BATCHES)
    if not waits or unbatched is None or count <= now:
        return
    why, lines = f"{case.describe_backlog()} {waits} ", parameter_pbtxt(MAX_CONCURRENT_BATCHES, count)
    if now > 1:
        why += f"The {now} batches that each may run at once were under way {case.busy_share:.0%} of the time."
    else:
        why += "For an instance to run other batches meanwhile, `execute` has to be `async def`, and to `await` "
        why += "whatever it waits for, such as `async_exec`."
    if not case.is_async:  # the model would not load with it
        lines = f"# once execute is async:\n# {lines}"
    changes = [(case.name, lines), *((name, "dynamic_batching { }") for name in unbatched)]
    title = f"Let an instance run {count} batches at once" + f", not {now}" * (now > 1)
    needs: Needs = "config" if case.is_async else "code"
    yield Advice("concurrent_batches", title, why, case.backlog * (1 - now / count), changes, needs=needs)


def advise_awaiting(case: AdviceCase) -> Iterator[Advice]:
    """Advises `await` where a model with max_concurrent_batches waits in a way that holds up its other batches."""
    if not (_blocks_its_loop(case) and (waits := _describe_waits(case))):
        return
    window = case.window
    why = (
        f"{waits} But they take turns: a batch waits {format_duration(window.copies)} for the instance's event loop, "
        f"and runs for {format_duration(window.compute)}. A call that blocks, such as `exec` or `time.sleep`, holds up "
        "all of the instance's batches. Await `async_exec`, an async client or `asyncio.to_thread` in its place."
    )
    yield Advice("blocking", "Do not block the event loop", why, window.copies + case.backlog, needs="code")


def _blocks_its_loop(case: AdviceCase) -> bool:
    """Returns whether an instance's batches wait for each other. They do so before `execute`, and so under `copies`."""
    window = case.window
    overlaps = case.slots > case.instances > 0 and window.busy_slots >= 1.5 * case.instances
    return overlaps and window.copies > window.compute / 2 and window.compute > _SHORTEST_BLOCK_SECONDS


def _describe_waits(case: AdviceCase) -> str:
    """Returns a sentence on what shows that the model's batches mostly wait, or "" if nothing does."""
    cpu = case.window.cpu_per_busy_slot
    cores = None if cpu is None else cpu * case.config.max_concurrent_batches
    calls = [each for each in case.window.calls if not each.is_direct]
    if cores is not None and cores > LITTLE_CPU:
        return ""
    if (share := sum(each.share for each in calls)) >= _MOSTLY_CALLS:
        callees = listing(each.model for each in calls)
        return f"Its batches spend {min(share, 1):.0%} of their time waiting for {callees}."
    if cores is None or case.is_on_gpu:  # to wait for a GPU is to work
        return ""
    return f"Its batches mostly wait: a busy instance uses {cores:.0%} of a core."


def _callees_to_batch(case: AdviceCase) -> list[str] | None:
    """Returns the callees that need dynamic batching to take more calls, or None if one could not take more anyway."""
    names: list[str] = []
    for callee in filter(None, (case.callee(each.model) for each in case.window.calls if _is_major(each))):
        config, window = callee.config, callee.window
        if config.is_ensemble:
            if (of_steps := _callees_to_batch(callee)) is None:
                return None
            names += of_steps
        elif callee.busy_share >= _SATURATED:
            has_room = config.max_batch_size >= 2 * window.rows_per_batch and window.closed_by.get(SHAPES, 0) < MOST
            if not has_room or config.has_sequences:
                return None
            names += [callee.name] * (callee.batching is None)
    return list(dict.fromkeys(names))


def _is_major(calls: CalleeUse) -> bool:
    return calls.share > 0.25 and not calls.is_direct
