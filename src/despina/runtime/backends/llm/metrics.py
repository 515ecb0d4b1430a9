"""A language model's Prometheus metrics."""

import time
from collections.abc import Mapping

from despina.runtime.pb_utils.metrics import Metric, MetricFamily

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_FLUSH_SECONDS = 0.5


class LlmMetrics:
    """One instance's metrics, labelled from the `arguments` of its `initialize`."""

    def __init__(self, arguments: Mapping[str, str]) -> None:
        of_model = {"model": arguments["model_name"], "version": arguments["model_version"]}
        gpu = arguments["model_instance_physical_device_id"]  # a group's instances on different GPUs have one name
        of_instance = {**of_model, "model_instance": arguments["model_instance_name"] + (f"@gpu{gpu}" if gpu else "")}

        def metric(name: str, description: str, kind: int) -> Metric:
            family = MetricFamily(f"despina_llm_{name}", description, kind)
            labels = of_instance if kind == MetricFamily.GAUGE else of_model
            return family.Metric(labels, _SECONDS if kind == MetricFamily.HISTOGRAM else None)

        counter, gauge, histogram = MetricFamily.COUNTER, MetricFamily.GAUGE, MetricFamily.HISTOGRAM
        self._first = metric("time_to_first_token_seconds", "From reaching an instance to the first token", histogram)
        self._between = metric("time_between_tokens_seconds", "From one token of an answer to the next", histogram)
        self._prompt = metric("prompt_tokens_total", "Tokens of the prompts that have been read", counter)
        self._cached = metric("cached_prompt_tokens_total", "Tokens of prompts that the prefix cache had", counter)
        self._generated = metric("generated_tokens_total", "Tokens that have been generated", counter)
        self._preemptions = metric("preemptions_total", "Times that a request gave up its cache for others", counter)
        self._gauges = (
            metric("running_requests", "Requests in the batch", gauge),
            metric("waiting_requests", "Requests that wait in an instance for a place or for memory", gauge),
            metric("kv_cache_usage_ratio", "Share of the key/value cache's budget that is in use", gauge),
        )
        self._shown = (0.0, 0.0, 0.0)
        self._counted_preemptions = 0
        self._unsent: list[tuple[Metric, float]] = []  # a histogram and a time, for each token
        self._flush_due = 0.0

    def count_token(self, is_first: bool, seconds: float) -> None:
        """Counts a generated token, and the `seconds` since the previous one or, for the first, since the arrival."""
        self._unsent.append((self._first if is_first else self._between, seconds))
        if time.monotonic() > self._flush_due:
            self.flush()

    def flush(self) -> None:
        """Sends the counted tokens to the server. Waking it for each would take 3% of a small model's step."""
        if self._unsent:
            self._generated.increment(len(self._unsent))
        for histogram, seconds in self._unsent:
            histogram.observe(seconds)
        self._unsent, self._flush_due = [], time.monotonic() + _FLUSH_SECONDS

    def count_prompt(self, tokens: int, cached: int) -> None:
        self._prompt.increment(tokens)
        self._cached.increment(cached)

    def report_load(self, running: int, waiting: int, cache_usage: float, preemptions: int) -> None:
        values = running, waiting, cache_usage
        for gauge, value, shown in zip(self._gauges, values, self._shown, strict=True):
            if value != shown:
                gauge.set(value)
        if preemptions > self._counted_preemptions:
            self._preemptions.increment(preemptions - self._counted_preemptions)
        self._shown, self._counted_preemptions = values, preemptions
