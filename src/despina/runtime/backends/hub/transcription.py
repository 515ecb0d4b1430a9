"""The task of turning speech into text, with Whisper."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from despina.core.errors import ServingError, invalid, quote
from despina.runtime.backends import import_framework
from despina.runtime.backends.hub.instance import Instance
from despina.runtime.backends.hub.spectrogram import Spectrogram
from despina.runtime.backends.hub.whisper import Recording, Transcript, Whisper
from despina.runtime.backends.hub.whisper_engine import Job, WhisperEngine
from despina.runtime.backends.llm.options import refuse_max_batch_size
from despina.runtime.backends.llm.outputs import send_error, send_outputs
from despina.runtime.backends.pytorch import heap
from despina.runtime.failures import report_exception
from despina.runtime.pb_utils.model_config import ModelConfig
from despina.runtime.pb_utils.request import InferenceRequest
from despina.runtime.pb_utils.streams import InferenceResponseSender
from despina.runtime.pb_utils.tensor import Tensor

_INPUTS = {
    **dict.fromkeys(("audio", "language", "prompt", "task", "timestamps"), "TYPE_STRING"),
    "temperature": "TYPE_FP32",
    "stream": "TYPE_BOOL",
}
_OUTPUTS = {**dict.fromkeys(("text_output", "language", "segments", "words"), "TYPE_STRING"), "duration": "TYPE_FP32"}


class Transcription:
    """A decoupled Python model that hands each request to a WhisperEngine."""

    def __init__(self) -> None:
        import_framework("av", extra="audio")  # before the weights are downloaded

    def complete_config(self, config: ModelConfig) -> ModelConfig:
        for name, kind in _INPUTS.items():
            config.add_input({"name": name, "data_type": kind, "dims": [1], "optional": name != "audio"})
        for name, kind in _OUTPUTS.items():
            config.add_output({"name": name, "data_type": kind, "dims": [1]})
        config.set_model_transaction_policy({"decoupled": True})
        return config

    def initialize(self, arguments: Mapping[str, str]) -> None:
        instance = Instance.read(arguments)
        refuse_max_batch_size(instance.config)
        self._max_seconds = instance.options.max_audio_seconds
        self._engine = WhisperEngine(instance, instance.in_thread)
        if instance.device.type == "cpu":
            heap.keep_freed_memory()

    def execute(self, requests: list[InferenceRequest]) -> None:
        for request in requests:
            try:
                job = self._read(request)
            except ServingError as error:
                send_error(request.get_response_sender(), error)
            except Exception as error:
                send_error(request.get_response_sender(), report_exception(error, "cannot read the request"))
            else:
                self._engine.add(job)

    def finalize(self) -> None:
        self._engine.close()

    def _read(self, request: InferenceRequest) -> Job:
        """Returns the Job for a request, or raises ServingError if its options are invalid."""
        from despina.runtime.backends.hub.audio import decode_audio

        whisper, sender = self._engine.whisper, request.get_response_sender()
        given = {tensor.name(): _input_value(tensor) for tensor in request.inputs()}
        if not given["audio"]:
            raise invalid("the audio file is empty")
        if not 0 <= (temperature := round(given.get("temperature", 0.0), 6)) <= 1:
            raise invalid(f"'temperature' must be from 0 to 1, got {temperature}")
        task, timestamps = given.get("task") or "transcribe", given.get("timestamps", "")
        decoding = whisper.read_decoding(task, timestamps, given.get("prompt", ""))
        language = whisper.read_language(given.get("language", ""))
        recording = Recording(Spectrogram(whisper.extractor), decoding, language, temperature, sender.is_cancelled)
        blocks = decode_audio(given["audio"], whisper.extractor.sampling_rate, self._max_seconds)
        return Job(recording, blocks, _ResponseWriter(sender, whisper, recording, given.get("stream", False)))


def _input_value(tensor: Tensor) -> Any:
    """Returns an input's one element: the audio as bytes, and any other string as text."""
    value = tensor.as_numpy().item()
    try:
        return value.decode() if isinstance(value, bytes) and tensor.name() != "audio" else value
    except UnicodeDecodeError as error:
        raise invalid(f"input {quote(tensor.name())} must be UTF-8: {error}") from None


class _ResponseWriter:
    """The TranscriptListener that sends responses. A slow client gets fewer, longer pieces, and holds up nobody."""

    def __init__(self, sender: InferenceResponseSender, whisper: Whisper, recording: Recording, streams: bool) -> None:
        self._sender, self._whisper, self._recording, self._streams = sender, whisper, recording, streams
        self._unsent = Transcript()
        self._has_sent_text = False

    def on_window(self, transcript: Transcript, is_last: bool) -> None:
        self._unsent.extend(transcript)
        if is_last or (self._streams and self._unsent.text.strip() and self._sender._sender.has_room()):
            send_outputs(self._sender, self._take_outputs(), is_last)

    def fail(self, error: ServingError) -> None:
        send_error(self._sender, error)

    def _take_outputs(self) -> dict[str, Any]:
        """Returns what is not sent yet. The pieces add up to a text without spaces at its ends."""
        unsent, text = self._unsent, self._unsent.text.rstrip()
        self._unsent = Transcript(unsent.text[len(text) :])
        texts = {
            "text_output": text if self._has_sent_text else text.lstrip(),
            "language": self._whisper.language_name(self._recording),
            "segments": json.dumps(unsent.segments),
            "words": json.dumps(unsent.words),
        }
        self._has_sent_text = True
        duration = self._recording.spectrogram.samples / self._whisper.extractor.sampling_rate
        return {**texts, "duration": np.float32(duration)}
