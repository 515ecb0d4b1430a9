"""What is measured, and how the rounds become a ratio and a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from statistics import median


class Figure(Enum):
    """A quantity that a row measures. The value is its key in the JSON report."""

    THROUGHPUT = "requests_per_s"
    TOKENS = "tokens_per_s"
    FIRST_TOKEN = "median_ms_to_first_token"
    BETWEEN_TOKENS = "median_ms_between_tokens"
    FIRST_TURN = "ms_to_first_token_of_first_turn"
    CACHED = "cached_prompt_tokens"
    AGREEMENT = "percent_of_tokens_as_in_fp32"
    CPU = "cpu_us_per_request"
    LATENCY = "median_latency_us"
    ADDED = "us_added_to_bare"
    TIME_PER_PROMPT = "ms_per_prompt"
    TIME_PER_REQUEST = "mean_ms_per_request"
    TIME_PER_STEP = "ms_per_step"
    TIME_TO_READY = "ms_to_ready"
    MEMORY = "pss_mib"
    BATCH_SIZE = "mean_rows_per_batch"
    LOOP_BUSY = "percent_of_a_core_in_each_loop"
    LOOP_CEILING = "requests_per_s_of_loop_cpu"

    @property
    def higher_is_better(self) -> bool:
        return self in (Figure.THROUGHPUT, Figure.TOKENS)


Sample = dict[Figure, float]  # one server's figures for one row, in one round or for one prompt


@dataclass(frozen=True)
class Ratio:
    """The median and the range of Despina's figure divided by the baseline's."""

    median: float
    low: float
    high: float

    @classmethod
    def between(cls, subject: Sequence[Sample], baseline: Sequence[Sample], figure: Figure) -> "Ratio":
        """Returns the ratio of two series of samples, divided pair by pair so that the machine's drift cancels."""
        ratios = [ours[figure] / theirs[figure] for ours, theirs in zip(subject, baseline, strict=True)]
        return cls(median(ratios), min(ratios), max(ratios))

    def meets(self, target: float, figure: Figure) -> bool:
        return self.median >= target if figure.higher_is_better else self.median <= target
