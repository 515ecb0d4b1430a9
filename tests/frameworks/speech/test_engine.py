"""Which requests the Whisper engine runs together, with a stand-in for the model."""

import contextlib
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from despina.runtime.backends.hub import whisper_engine
from despina.runtime.backends.hub.spectrogram import Spectrogram
from despina.runtime.backends.hub.whisper import Decoding, Recording, Transcript, Whisper
from despina.runtime.backends.llm.options import LlmOptions
from tests.frameworks.speech.recordings import RATE


class StandIn(Whisper):
    """Notes each batch by its recordings' names, which stand where their languages would."""

    def __init__(self, instance):
        self.extractor = transformers.WhisperFeatureExtractor()
        self.batches, self.has_started, self.may_run = [], threading.Event(), threading.Event()

    def transcribe_window(self, batch):
        self.has_started.set()
        self.may_run.wait()
        self.batches.append(names := [each.language for each in batch])
        if "bad" in names:
            raise RuntimeError("bang")
        for each in batch:
            each.seek += self.extractor.nb_max_frames
        return [Transcript() for _ in batch]


@pytest.fixture
def run(monkeypatch):
    """Returns the batches and the outcomes of requests that arrive while the engine is busy."""
    monkeypatch.setattr(whisper_engine, "Whisper", StandIn)
    monkeypatch.setattr(whisper_engine, "_DECODING_SECONDS", 100)
    instance = SimpleNamespace(options=LlmOptions("any", max_audio_seconds=70), device=torch.device("cpu"))
    engine = whisper_engine.WhisperEngine(instance, contextlib.nullcontext)

    def add(name, seconds, task="transcribe", timestamps=""):
        outcome = Future()
        client = SimpleNamespace(on_window=lambda _, is_last: is_last and outcome.set_result(None))
        client.fail = outcome.set_result
        spectrogram = Spectrogram(engine.whisper.extractor)
        recording = Recording(spectrogram, Decoding(task, timestamps, ()), name, 0.0, lambda: name == "gone")
        engine.add(whisper_engine.Job(recording, iter(np.zeros((seconds, RATE), np.float32)), client))
        return outcome

    def run(*requests, first_seconds=1):
        add("first", first_seconds)
        engine.whisper.has_started.wait()
        outcomes = [add(*each) for each in requests]
        engine.whisper.may_run.set()
        errors = [each.result(60) for each in outcomes]
        return engine.whisper.batches[1:], [each and each.message for each in errors]

    yield run
    engine.close()


def test_a_batch_has_the_same_options_and_the_closest_lengths(run):
    others = [("translated", 2, "translate"), ("words", 2, "transcribe", "word"), ("words", 2, "transcribe", "word")]
    batches, _ = run(("short", 2), ("longer", 25), *[("short", 3)] * 7, *others)
    assert batches == [["short"] * 8, ["longer"], ["translated"], ["words"], ["words"]]


def test_recordings_take_turns_by_the_window(run):
    batches, _ = run(("long", 70), ("short", 2), ("minute", 60))
    assert batches == [["long", "minute"], ["short"], ["long", "minute"], ["long"]]


def test_a_new_request_waits_only_for_the_window_that_is_running(run):
    batches, _ = run(("short", 2), first_seconds=70)
    assert batches[0] == ["short"]


def test_long_files_wait_to_be_decoded_while_much_audio_is_held(run):
    batches, _ = run(("a", 65), ("b", 65), ("c", 60), ("short", 2))
    assert batches == [["a", "b"], ["short"], ["a", "b"], ["a", "b"], ["c"], ["c"]]


def test_a_failure_or_a_cancellation_harms_no_other_request(run):
    batches, errors = run(("good", 2), ("gone", 2), ("bad", 2))
    assert batches == [["good", "bad"], ["good"], ["bad"]]
    assert errors[:2] == [None, "the request was cancelled"]
    assert "transcribing failed" in errors[2]
