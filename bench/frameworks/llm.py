"""A served language model against transformers' `generate`."""

import http.client
import json
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from enum import Enum
from itertools import count, pairwise
from statistics import median
from typing import Any

from bench.errors import BenchError
from bench.figures import Figure, Sample
from bench.models import ModelFolder
from bench.serving.process import RunningServer, serving
from bench.serving.servers import ServerSpec
from despina.core.system.machine import usable_cpus

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # as in workloads/smollm
FOLDER = ModelFolder("smollm", load_timeout_s=240)  # a first load may convert its weights
MAX_ROUNDS = 3  # a bare turn takes most of a minute
TIMEOUT_S = 120

STORY = (
    "The lighthouse keeper climbed the stairs every evening, counted the ships that passed the northern rocks, and "
    "wrote their names in a book that nobody had asked to see for thirty years. In winter the supply boat came only "
    "once a month, so he learned to bake his own bread, to mend the pump with wire and patience, and to tell the "
    "weather by the colour of the water. One morning he found a bottle on the shore, and the letter inside it began "
    "with"
)

GenerationJob = tuple[str, int]  # a prompt, and how many tokens to generate

# Prompts of 6 to 81 words and answers of 16 to 76 tokens, paired so that neither predicts the other.
JOBS: list[GenerationJob] = [
    (" ".join(STORY.split()[: 6 + 5 * number]), 16 + 4 * (number * 7 % 16)) for number in range(16)
]
SINGLE_JOB: GenerationJob = (JOBS[5][0], 64)
LATE_JOB: GenerationJob = (JOBS[3][0], 4)
EARLIER_JOBS: list[GenerationJob] = [(prompt, 32) for prompt, _ in JOBS[:4]]


class Scenario(Enum):
    """A pattern of requests to the language model. The value is its label."""

    MANY = "16 requests at once, of mixed lengths"
    ONE = "one stream"
    LATE = "a request that arrives while 4 others are generating"


@dataclass
class TimedText:
    """A generated text, with the times at which it was asked for and its pieces arrived."""

    asked_at: float
    text: str = ""
    tokens: int = 0
    times: list[float] = field(default_factory=list)


def compare(
    server: ServerSpec, scenarios: Sequence[Scenario], rounds: int
) -> dict[Scenario, list[tuple[Sample, Sample]]]:
    """Plays each scenario on the server and on bare transformers in turn, and returns the pairs of samples."""
    bare = _BareLlm()
    pairs: dict[Scenario, list[tuple[Sample, Sample]]] = {scenario: [] for scenario in scenarios}
    with serving(server, [FOLDER]) as running:
        stream_generation(running, LATE_JOB)
        bare.generate(LATE_JOB, 0)
        prompt_numbers = count()
        for number in range(rounds):
            for scenario in scenarios if number < MAX_ROUNDS else {Scenario.ONE}.intersection(scenarios):
                print(f"llm: round {number + 1}, {scenario.value}", file=sys.stderr)
                jobs = numbered(_scenario_jobs(scenario), next(prompt_numbers))
                # Swapping who goes first keeps a steady drift from favouring either.
                if number % 2:
                    ours, theirs = _run_on_server(running, scenario, jobs), bare.run_scenario(scenario, jobs)
                else:
                    theirs, ours = bare.run_scenario(scenario, jobs), _run_on_server(running, scenario, jobs)
                for one, other in zip(ours, theirs, strict=True):
                    if (one.text, one.tokens) != (other.text, other.tokens):
                        raise BenchError(f"wrong answer: generate gives {other.text!r}, the server {one.text!r}")
                pairs[scenario].append((_compute_figures(scenario, ours), _compute_figures(scenario, theirs)))
    return pairs


def numbered(jobs: Sequence[GenerationJob], number: int) -> list[GenerationJob]:
    """Starts each prompt with a number of its own, so that no prefix cache holds it. Each `number` gives new ones."""
    return [(f"{number * len(JOBS) + index}. {prompt}", tokens) for index, (prompt, tokens) in enumerate(jobs)]


def _compute_figures(scenario: Scenario, answers: list[TimedText]) -> Sample:
    if scenario is Scenario.LATE:
        return {Figure.FIRST_TOKEN: (answers[-1].times[0] - answers[-1].asked_at) * 1e3}
    return stream_figures(answers)


def stream_figures(answers: Sequence[TimedText]) -> Sample:
    """Returns the tokens a second from the first request to the last token, and the median waits for a token."""
    seconds = max(each.times[-1] for each in answers) - min(each.asked_at for each in answers)
    return {
        Figure.TOKENS: sum(each.tokens for each in answers) / seconds,
        Figure.FIRST_TOKEN: median(each.times[0] - each.asked_at for each in answers) * 1e3,
        Figure.BETWEEN_TOKENS: median(b - a for each in answers for a, b in pairwise(each.times)) * 1e3,
    }


def _scenario_jobs(scenario: Scenario) -> list[GenerationJob]:
    return {Scenario.MANY: JOBS, Scenario.ONE: [SINGLE_JOB], Scenario.LATE: [*EARLIER_JOBS, LATE_JOB]}[scenario]


def _run_on_server(running: RunningServer, scenario: Scenario, jobs: list[GenerationJob]) -> list[TimedText]:
    """Sends the jobs to the server at once, but for a late one, which is the last. Returns the answers."""
    at_once, begun = jobs[:-1] if scenario is Scenario.LATE else jobs, threading.Semaphore(0)
    with ThreadPoolExecutor(len(jobs)) as pool:
        answers = [pool.submit(stream_generation, running, job, begun) for job in at_once]
        if scenario is not Scenario.LATE:
            return [each.result() for each in answers]
        for _ in at_once:
            begun.acquire(timeout=TIMEOUT_S)
        late = stream_generation(running, jobs[-1])
        earlier = [each.result() for each in answers]
    if late.times[0] > min(each.times[-1] for each in earlier):
        raise BenchError("the late request got its first token only once another had ended")
    return [*earlier, late]


def stream_generation(
    running: RunningServer, job: GenerationJob, begun: threading.Semaphore | None = None, model: str = FOLDER.name
) -> TimedText:
    """Sends a job to `generate_stream` and collects the answer. Releases `begun` when the first token arrives."""
    body = {"text_input": job[0], "max_tokens": job[1], "ignore_eos": True, "stream": True}
    answer = TimedText(time.perf_counter())
    with closing(http.client.HTTPConnection(running.http_address, timeout=TIMEOUT_S)) as connection:
        text = json.dumps(body | {"return_num_output_tokens": True})
        connection.request("POST", f"/v2/models/{model}/generate_stream", text)
        for line in filter(bytes.strip, connection.getresponse()):
            if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                raise BenchError(event["error"])
            answer.times.append(time.perf_counter())
            answer.text += event["text_output"]
            answer.tokens += event["num_output_tokens"]
            if begun and len(answer.times) == 1:
                begun.release()
    return answer


class _BareLlm:
    """The model on transformers alone. It is also the streamer that `generate` calls, to time each token."""

    def __init__(self) -> None:
        import torch
        import transformers

        torch.set_num_threads(usable_cpus())  # as the server's one instance has
        transformers.logging.disable_progress_bar()
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
        self._model.generation_config.eos_token_id = None
        self._times: list[float] = []

    def run_scenario(self, scenario: Scenario, jobs: list[GenerationJob]) -> list[TimedText]:
        """Runs the scenario's jobs one after another. A late request counts as asked at the first job's first token."""
        asked_at = time.perf_counter()
        answers = [self.generate(job, asked_at) for job in jobs]
        if scenario is Scenario.LATE:
            answers[-1].asked_at = answers[0].times[0]
        return answers

    def generate(self, job: GenerationJob, asked_at: float) -> TimedText:
        inputs, self._times = self._tokenizer(job[0], return_tensors="pt"), []
        output = self._model.generate(**inputs, max_new_tokens=job[1], do_sample=False, streamer=self)
        tokens = output[0, inputs["input_ids"].shape[1] :]
        text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return TimedText(asked_at, text, len(tokens), self._times[1:])  # the first is the prompt's

    def put(self, tokens: Any) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        """Does nothing. `generate` requires this method of a streamer."""
