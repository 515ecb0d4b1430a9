"""Advice rules for the time that requests spend outside the queue. Each yields its advice only if it applies."""

import math
from collections.abc import Iterator

from despina.core.durations import format_duration
from despina.core.errors import listing
from despina.core.parameters import EXECUTION_ENV_PATH, MAX_EXECUTION_SECONDS, WORKER_GROUP
from despina.engine.explain.case import MOST, Advice, AdviceCase, Needs, parameter_pbtxt
from despina.engine.explain.window import CalleeUse
from despina.repository.backends.known import OPENVINO, PYTORCH, TENSORFLOW, THREAD_PARAMETERS

_DOMINANT = 0.6
_CROWDED = 1.5  # threads that want a core, for each core
_SATURATED = 0.9


def advise_on_stuck_batch(case: AdviceCase) -> Iterator[Advice]:
    """Advises a stack dump and an execution limit where a batch is overdue, unless a callee's batch is the cause."""
    callees = filter(None, (case.callee(each.model) for each in case.window.calls))
    if not case.has_overdue_batch or any(callee.has_overdue_batch for callee in callees):
        return
    running, usual = format_duration(case.running_seconds), case.window.percentile(0.99)
    why = (
        f"A batch has been running for {running}, though 99% of requests took {format_duration(usual)} or less. "
        f"`py-spy dump --pid {case.running_pid}` shows where it is. With a limit, such a worker is replaced."
    )
    config = [(case.name, parameter_pbtxt(MAX_EXECUTION_SECONDS, math.ceil(max(20 * usual, 10))))]
    has_limit = case.config.seconds(MAX_EXECUTION_SECONDS)
    yield Advice("stuck", "Find out why a batch does not end", why, case.running_seconds, [] if has_limit else config)


def advise_worker_group(case: AdviceCase) -> Iterator[Advice]:
    """Advises a worker group where BLS calls lose time between processes, and could be direct calls."""
    window = case.window
    if not case.config.allows_direct_calls:
        return
    lost: dict[CalleeUse, float] = {}
    for calls in window.calls:
        callee = case.callee(calls.model)
        if not callee or calls.is_direct or not calls.is_blocking:
            continue
        may_join = callee.config.allows_direct_calls and _share_environment(case, callee)
        # A callee that gathers its callers' requests into batches would lose that, and only the engine splits a call.
        if may_join and callee.window.requests_per_batch < 1.5 and callee.window.full_parts_share < MOST:
            on_the_way = calls.seconds - callee.window.queue - callee.window.compute
            if callee.window.requests and on_the_way > 0:
                lost[calls] = window.seconds_in(calls) * on_the_way / calls.seconds
    if not lost:
        return
    names = [calls.model for calls in lost]
    why = (
        f"A request makes {sum(calls.count for calls in lost):.3g} calls to {listing(names)}, and they spend "
        f"{format_duration(sum(lost.values()))} between processes. In a worker group, each `exec` is a function call, "
        "though an `async_exec` is not. Give the members the same number of instances."
    )
    lines = parameter_pbtxt(WORKER_GROUP, case.config.worker_group or case.name)
    config = [(name, lines) for name in dict.fromkeys([case.name, *names])]
    yield Advice("worker_group", "Put the model and its callees in one worker group", why, sum(lost.values()), config)


def advise_concurrent_calls(case: AdviceCase) -> Iterator[Advice]:
    """Advises `async_exec` where a model spends most of its time on several calls, one after another."""
    window = case.window
    crossing = [calls for calls in window.calls if not calls.is_direct]
    share, count = sum(calls.share for calls in crossing), sum(calls.count for calls in crossing)
    count *= max(window.requests_per_batch, 1) / window.parts_per_request
    # Past 1, they overlap already. A stream's steps follow from each other.
    if case.config.is_ensemble or not _DOMINANT <= share <= 1.1 or count < 1.9 or case.config.is_decoupled:
        return
    why = (
        f"{min(share, 1):.0%} of the model's time goes to waiting for {count:.3g} calls to "
        f"{listing(calls.model for calls in crossing)}, one after another. If some do not need each other's results, "
        "start them with `async_exec` and await them with `asyncio.gather`, or send their rows in one call."
    )
    config = []
    for calls in crossing:
        callee = case.callee(calls.model)
        if callee and calls.count >= 1.9 and not callee.config.is_ensemble and not callee.config.has_sequences:
            if callee.config.max_batch_size > 1 and callee.batching is None:
                config.append((callee.name, "dynamic_batching { }"))
            elif callee.batching is None and callee.slots == 1:
                kind = callee.config.instance_group[0].kind
                config.append((callee.name, f"instance_group [{{ count: {min(round(calls.count), 4)} kind: {kind} }}]"))
    # Half, since only the model's author knows which calls can overlap.
    at_stake = window.compute * min(share, 1) / 2
    yield Advice("serial_calls", "Make the calls at the same time", why, at_stake, config, needs="code")


def advise_fewer_threads(case: AdviceCase) -> Iterator[Advice]:
    """Advises fewer threads or instances where the model's threads outnumber the cores and wait for them."""
    window = case.window
    ran, waited, working = window.mean_cpu("ran"), window.mean_cpu("waited"), round(window.mean_cpu("threads"))
    if case.is_on_gpu or not case.busy_share or window.call_share > _DOMINANT or waited < ran / 2:
        return
    # Both sides count only this server's threads: a model is not to blame for other programs on the machine.
    own_cores = max(case.cores * case.workers // max(round(window.mean_cpu("workers")), case.workers), 1)
    busy = min(window.busy_slots / case.instances, 1.0)  # an instance is busy as soon as one of its slots is
    while_busy = window.mean_cpu("demand") + (ran + waited) * (1 / max(busy, 0.1) - 1)
    if while_busy < _CROWDED * case.cores or working <= _CROWDED * own_cores or ran < busy / 4:
        return
    why = (
        f"{working} threads worked for this model, on a server with {case.cores} cores. "
        f"They spent {waited / (ran + waited):.0%} of their time waiting for a core, and a batch waits for the last."
    )
    count, lines = min(case.instances, own_cores), []
    needs: Needs = "config"
    if count < case.instances:
        several = len(case.config.instance_group) > 1
        lines.append(f"instance_group [{{ count: {count} kind: KIND_CPU }}]" + "  # in place of all groups" * several)
    if working > _CROWDED * case.instances:
        backend, each = case.config.backend, max(own_cores // count, 1)
        if backend in THREAD_PARAMETERS:
            # PyTorch's is for each instance. The others' instances share a pool, and only some work beside it.
            size = {PYTORCH: each, OPENVINO: own_cores, TENSORFLOW: own_cores}.get(backend, own_cores - count + 1)
            lines.append(parameter_pbtxt(THREAD_PARAMETERS[backend][0], size))
        else:
            why += f" In model.py, size each instance's thread pools for {each}, as by torch.set_num_threads({each})."
            needs = "code"
    elif not lines:
        return
    # Fewer threads would still have the same work to do.
    at_stake = (window.compute + case.backlog) * waited / (ran + waited) / 2
    config = [(case.name, "\n".join(lines))] if lines else []
    yield Advice("threads", "Use fewer threads", why, at_stake, config, needs=needs)


def advise_cheaper_transfer(case: AdviceCase) -> Iterator[Advice]:
    """Advises binary data or shared memory where receiving and sending take much of a request's time."""
    window = case.window
    if window.receiving + window.sending < max(0.4 * window.latency, 0.002):
        return
    why = (
        f"A request takes {format_duration(window.receiving)} to arrive and be decoded, and its response "
        f"{format_duration(window.sending)} to be encoded. If tensors travel as JSON or compressed, "
        "have clients send and ask for binary data, or use gRPC. If they do, the network or the client is slow: "
        "send less, such as an encoded image that a model decodes, or use shared memory on one machine."
    )
    yield Advice("transfer", "Move tensors more cheaply", why, window.receiving + window.sending, needs="code")


def advise_on_busy_event_loop(case: AdviceCase) -> Iterator[Advice]:
    """Advises larger requests or more servers where the event loop is saturated."""
    window = case.window
    if window.loop_share >= _SATURATED:
        why = (
            f"The server's event loop was busy {window.loop_share:.0%} of the time, and it has only one core. Have "
            "clients put several rows in a request, or run more servers on the port with --reuse-http-port and "
            "--reuse-grpc-port."
        )
        at_stake = window.latency - window.compute - min(window.queue, case.queue_delay) - case.backlog
        yield Advice("event_loop", "Take load off the server's process", why, at_stake, needs="hardware")


def _share_environment(case: AdviceCase, other: AdviceCase) -> bool:
    """Returns whether two models run in one Python environment. A path that is not absolute is a model's own."""
    ours, theirs = (each.config.parameters.get(EXECUTION_ENV_PATH, "") for each in (case, other))
    return ours == theirs and ours[:1] in ("", "/")
