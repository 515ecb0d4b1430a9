"""The patterns of requests that the servers are compared on."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from bench.errors import BenchError
from bench.figures import Figure, Sample
from bench.frameworks.llm import JOBS, SINGLE_JOB, STORY, GenerationJob, numbered, stream_figures
from bench.llm_servers.client import Completion, Prompt, complete

# New prompts can share only the start of a chat template, and the first digits of their numbers.
MAX_CACHED_TOKENS = 8
_CHAT_PARAGRAPHS = 10  # about 1,000 tokens
_CHAT_ANSWER_TOKENS = 24


@dataclass(frozen=True)
class Workload:
    """A pattern of requests, and the figure by which it is judged."""

    label: str
    figure: Figure
    requests: int  # the most that run at once
    context: int  # enough tokens for any one of them
    # Takes a server's address and a number that makes the prompts new. Returns the figures and the answers to check.
    run: Callable[[str, int], tuple[Sample, list[Completion]]]


def _run_at_once(jobs: Sequence[GenerationJob], address: str, number: int) -> tuple[Sample, list[Completion]]:
    with ThreadPoolExecutor(len(jobs)) as pool:
        answers = list(pool.map(lambda job: _complete_uncached(address, *job), numbered(jobs, number)))
    return stream_figures(answers), answers


def _run_chat(address: str, number: int) -> tuple[Sample, list[Completion]]:
    """Asks two questions about a long text. The second request repeats the first, and the server's own answer."""
    log = "\n\n".join(f"Year {year}. {STORY} his name." for year in range(1, _CHAT_PARAGRAPHS + 1))
    opening = [
        {"role": "system", "content": f"{number}. Answer from this log.\n\n{log}"},
        {"role": "user", "content": "Describe the keeper's evenings in detail."},
    ]
    first = _complete_uncached(address, opening, _CHAT_ANSWER_TOKENS)
    follow_up = [
        {"role": "assistant", "content": first.text},
        {"role": "user", "content": "What did he learn to do in winter, and why did he have to?"},
    ]
    second = complete(address, opening + follow_up, _CHAT_ANSWER_TOKENS)
    sample = {
        Figure.FIRST_TOKEN: second.ms_to_first_token,
        Figure.FIRST_TURN: first.ms_to_first_token,
        Figure.CACHED: second.cached_tokens,
    }
    return sample, [second]


def _complete_uncached(address: str, prompt: Prompt, tokens: int) -> Completion:
    answer = complete(address, prompt, tokens)
    if answer.cached_tokens > MAX_CACHED_TOKENS:
        raise BenchError(f"a prompt that should be new had {answer.cached_tokens} cached tokens")
    return answer


ONE_STREAM = Workload("one stream", Figure.TOKENS, 1, 256, partial(_run_at_once, [SINGLE_JOB]))
MIXED = Workload("16 requests at once, of mixed lengths", Figure.TOKENS, len(JOBS), 256, partial(_run_at_once, JOBS))
SECOND_TURN = Workload("a chat's second turn, after 1,000 tokens", Figure.FIRST_TOKEN, 1, 2048, _run_chat)
