"""The flags that choose what the metrics port reports."""

import argparse
import math
from collections.abc import Iterator
from typing import Any

from despina.core.errors import listing, quote
from despina.core.spelling import spelling_hint
from despina.engine.options import MetricsOptions
from despina.flags.parsing import boolean, flag_group, integer

_SWITCHES = ("counter_latencies", "summary_latencies", "histogram_latencies")
_SETTINGS = (*_SWITCHES, "summary_quantiles")


def add_to(parser: argparse.ArgumentParser) -> None:
    add = flag_group(parser, "metrics")
    add("metrics-config", _parse_setting, [], f"one of {', '.join(_SETTINGS)}", "SETTING=VALUE")
    add("allow-cpu-metrics", boolean, True, "report the machine's CPU and memory")
    add("allow-gpu-metrics", boolean, True, "report the GPUs' load, memory and power")
    add("metrics-interval-ms", integer(1), 2000, "the least time between two readings of the machine")


def read_options(flags: argparse.Namespace, warnings: list[str]) -> MetricsOptions:
    """Returns the metrics options. A bad --metrics-config is only a warning, since Triton starts with one too."""
    settings: dict[str, Any] = {}
    for name, text in flags.metrics_config:
        if name in _SWITCHES:
            try:
                settings[name] = boolean(text)
            except argparse.ArgumentTypeError as error:
                warnings.append(f"--metrics-config={name} is ignored: {error}")
        elif name not in _SETTINGS:
            hint = spelling_hint(name, _SETTINGS) or f"; choose from {listing(_SETTINGS)}"
            warnings.append(f"--metrics-config has no setting {quote(name)}{hint}")
        elif quantiles := tuple(sorted(set(_parse_quantiles(text, warnings)))):
            settings[name] = quantiles
    if "summary_quantiles" in settings and not settings.get("summary_latencies"):
        warnings.append(
            "--metrics-config=summary_quantiles has no effect without --metrics-config=summary_latencies=true"
        )
    cpu, gpu = flags.allow_cpu_metrics, flags.allow_gpu_metrics
    return MetricsOptions(**settings, cpu=cpu, gpu=gpu, interval_seconds=flags.metrics_interval_ms / 1000)


def _parse_setting(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"expected SETTING=VALUE, such as summary_latencies=true, got {quote(text)}")
    return name, value


def _parse_quantiles(text: str, warnings: list[str]) -> Iterator[float]:
    """Yields the quantiles of Triton's QUANTILE:ERROR list. The error is optional and unused: all are equally exact."""
    for pair in text.split(","):
        try:
            quantile, *error = map(float, pair.split(":"))
        except ValueError:
            quantile, error = math.nan, []
        if 0 <= quantile <= 1 and len(error) <= 1:
            yield quantile
        else:
            expected = "expected QUANTILE:ERROR with a quantile from 0 to 1, such as 0.5:0.05,0.99:0.001"
            warnings.append(f"--metrics-config=summary_quantiles: {quote(pair)} is ignored; {expected}")
