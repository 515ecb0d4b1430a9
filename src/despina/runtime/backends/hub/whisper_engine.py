"""The loop that decodes audio and runs Whisper, on a thread of its own, while requests join and leave."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

import torch

from despina.core.errors import Code, ServingError, shutting_down
from despina.core.system.cpu_policy import adjust_thread_pools
from despina.core.tensors import Array
from despina.runtime.backends.hub.instance import Instance
from despina.runtime.backends.hub.whisper import Recording, Transcript, Whisper
from despina.runtime.failures import report_exception
from despina.runtime.gpu import driver

_FAILED = "transcribing failed"
_BATCH_WINDOWS = {"cpu": 8, "cuda": 32}
_DECODING_SECONDS = 0.1  # that each file gets between two batches
_HELD_RECORDINGS = 2  # of the greatest length; past that much audio, long files take turns to be decoded


class TranscriptListener(Protocol):
    """Gets one request's results."""

    def on_window(self, transcript: Transcript, is_last: bool) -> None: ...

    def fail(self, error: ServingError) -> None: ...


@dataclass(eq=False)
class Job:
    """One request in the engine."""

    recording: Recording
    blocks: Iterator[Array]  # of samples, from its file
    client: TranscriptListener
    turn: int = 0  # the step in which it last ran, or the one before it arrived

    @property
    def frames_left(self) -> int:
        """It is 0 until the file is decoded."""
        return self.recording.spectrogram.frames - self.recording.seek


class WhisperEngine:
    """One instance's loop. A step runs one window of each request in a batch, so a long one holds up no other."""

    def __init__(self, instance: Instance, in_thread: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        """Loads the model on the loop's thread, which runs inside the context `in_thread()`."""
        self._instance = instance
        self._changed = threading.Condition()
        self._jobs: list[Job] = []  # in the order of their arrival
        self._steps = 0
        self._stop_error: ServingError | None = None
        loaded: Future[Whisper] = Future()
        self._thread = threading.Thread(target=self._run_loop, args=[in_thread, loaded], name="whisper", daemon=True)
        self._thread.start()
        self.whisper = loaded.result()

    def add(self, job: Job) -> None:
        """Hands a job to the loop, and blocks until there is room for another, so a backlog stays in the server."""
        with self._changed:
            if self._stop_error:
                raise SystemExit(self._stop_error.message)  # the worker is replaced
            job.turn = self._steps - 1  # ahead of the batch that is running
            self._jobs.append(job)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._stop_error or len(self._jobs) < self._instance.options.max_num_seqs)

    def close(self) -> None:
        self._stop(shutting_down())
        self._thread.join()

    def _stop(self, error: ServingError) -> None:
        with self._changed:
            self._stop_error = self._stop_error or error
            self._changed.notify_all()

    def _run_loop(
        self, in_thread: Callable[[], contextlib.AbstractContextManager[object]], loaded: Future[Whisper]
    ) -> None:
        """Loads the model, runs steps until the engine closes or fails, and then fails every unfinished job."""
        with contextlib.ExitStack() as contexts:
            try:
                contexts.enter_context(in_thread())
                loaded.set_result(Whisper(self._instance))
            except BaseException as error:
                loaded.set_exception(error)
                return
            contexts.enter_context(torch.inference_mode())
            try:
                while self._wait_for_work():
                    self._step()
                    adjust_thread_pools()
            except Exception as error:
                self._stop(report_exception(error, _FAILED))
            assert self._stop_error
            for job in self._jobs.copy():
                self._fail(job, self._stop_error)

    def _wait_for_work(self) -> bool:
        """Returns False once the engine is closing."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._stop_error)
            return not self._stop_error

    def _step(self) -> None:
        """Drops cancelled jobs, decodes some of each new file, and runs one batch."""
        for job in self._jobs.copy():
            if not self._drop_if_cancelled(job) and not job.frames_left and self._may_decode(job):
                self._decode(job)
        if batch := self._next_batch():
            self._steps += 1
            self._run(batch)

    def _may_decode(self, job: Job) -> bool:
        """Returns whether there is memory for more of a job's audio. A short file and the oldest always have it."""
        extractor = self.whisper.extractor
        if job is self._jobs[0] or job.recording.spectrogram.samples <= extractor.n_samples:
            return True
        seconds = sum(each.recording.spectrogram.samples for each in self._jobs.copy()) / extractor.sampling_rate
        return bool(seconds < _HELD_RECORDINGS * self._instance.options.max_audio_seconds)

    def _decode(self, job: Job) -> None:
        """Decodes a job's file until it ends, its time is up, or it turns out to be longer than a window."""
        spectrogram, deadline = job.recording.spectrogram, time.monotonic() + _DECODING_SECONDS
        try:
            for block in job.blocks:
                spectrogram.add(block)
                if time.monotonic() > deadline or (len(block) and not self._may_decode(job)):
                    return
            spectrogram.finish()
        except ServingError as error:
            self._fail(job, error)
        except Exception as error:
            self._fail(job, report_exception(error, "cannot decode the audio"))

    def _next_batch(self) -> list[Job]:
        """Returns the job that has waited longest, and those with its options that are closest to it in length."""
        ready = sorted((job for job in self._jobs.copy() if job.frames_left), key=lambda job: job.turn)
        if not ready or ready[0].recording.decoding.timestamps == "word":  # other rows would shift its words' times
            return ready[:1]
        whisper = self.whisper

        def options(job: Job) -> object:
            return job.recording.decoding, whisper.is_timed(job.recording)

        def speech(job: Job) -> int:
            left = job.recording.spectrogram.samples - job.recording.seek * whisper.extractor.hop_length
            return int(min(left, whisper.extractor.n_samples))

        alike = [job for job in ready if options(job) == options(ready[0])]
        alike.sort(key=lambda job: abs(speech(job) - speech(ready[0])))
        return alike[: _BATCH_WINDOWS[self._instance.device.type]]

    def _run(self, batch: list[Job]) -> None:
        """Transcribes the next window of each job. On failure, tries each alone, so that one cannot fail the others."""
        try:
            transcripts = self.whisper.transcribe_window([job.recording for job in batch])
        except Exception as error:
            if fault := driver.sticky_error():
                raise ServingError(Code.INTERNAL, f"the GPU cannot be used any more: {fault}") from error
            if len(batch) == 1:
                self._fail(batch[0], report_exception(error, _FAILED))
                return
        else:
            for job, transcript in zip(batch, transcripts, strict=True):
                job.turn = self._steps
                if not self._drop_if_cancelled(job):
                    job.client.on_window(transcript, is_last=job.frames_left <= 0)
                    if job.frames_left <= 0:
                        self._remove(job)
            return
        for job in batch:
            self._run([job])

    def _drop_if_cancelled(self, job: Job) -> bool:
        if is_cancelled := job.recording.is_cancelled():
            self._fail(job, ServingError(Code.CANCELLED, "the request was cancelled"))
        return is_cancelled

    def _fail(self, job: Job, error: ServingError) -> None:
        job.client.fail(error)
        self._remove(job)

    def _remove(self, job: Job) -> None:
        with self._changed:
            self._jobs.remove(job)
            self._changed.notify_all()
