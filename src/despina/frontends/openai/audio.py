"""POST /v1/audio/transcriptions and /v1/audio/translations, for any model from an audio file to text."""

import html
import math
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from despina.core import datatypes
from despina.core.errors import listing, quote
from despina.engine.models.model import LoadedModel
from despina.frontends.http.responses import Response
from despina.frontends.openai.body import OpenAiBody
from despina.frontends.openai.errors import BadParameter
from despina.frontends.openai.exchange import OpenAiRequests, Outputs
from despina.frontends.openai.form import OpenAiForm
from despina.transport.http1.service import response_start

Json = dict[str, Any]

_FORMATS = ("json", "text", "srt", "vtt", "verbose_json")
_TIMED_FORMATS = ("srt", "vtt", "verbose_json")
_GRANULARITIES = ("segment", "word")
_PARAMETERS = {"timestamps": "response_format", "task": "model"}  # those that set an input of another name


async def transcribe(task: str, exchange: OpenAiRequests, body: OpenAiBody) -> Json | Response | AsyncIterator[Json]:
    """Answers a call to "transcribe" or "translate", with the whole reply or, if it streams, with its events."""
    assert isinstance(body, OpenAiForm)
    model = await exchange.find(body.require("model", str))
    if not body.file:
        raise BadParameter("file", "'file' is required, and must not be empty; with curl, write -F file=@PATH")
    response_format = body.take("response_format", str, default="json")
    if response_format not in _FORMATS:
        problem = f"'response_format' must be one of {listing(_FORMATS)}, got {quote(response_format)}"
        raise BadParameter("response_format", problem)
    granularities = _take_granularities(body, response_format)
    streams = body.take("stream", bool, default=False)
    if streams and response_format in _TIMED_FORMATS:
        raise BadParameter("stream", f"'stream' gives only text, not {quote(response_format)}; leave out one of them")
    inputs = {
        "task": task == "translate" and task,
        "language": body.take("language", str),
        "prompt": body.take("prompt", str),
        "temperature": _take_temperature(body),
        "timestamps": response_format in _TIMED_FORMATS and ("word" if "word" in granularities else "segment"),
        "stream": streams and "stream" in model.signature.inputs,
    }
    body.refuse_rest({"chunking_strategy": ("auto",)})
    inputs = {name: value for name, value in inputs.items() if value}
    _check_model(model, inputs)

    responses = exchange.run_with_file(model, inputs, "audio", body.file)
    transcript = _Transcript()
    if streams:
        return _events(transcript, responses)
    async for outputs in responses:
        transcript.add(outputs)
    if response_format == "json":
        return {"text": transcript.text, **transcript.usage()}
    if response_format == "verbose_json":
        return transcript.verbose(task, granularities)
    text = transcript.text + "\n" if response_format == "text" else _subtitles(transcript, response_format == "vtt")
    return response_start(200, f"text/{'vtt' if response_format == 'vtt' else 'plain'}; charset=utf-8"), text.encode()


def _take_granularities(body: OpenAiBody, response_format: str) -> list[str]:
    name = "timestamp_granularities"
    given = body.take(name, str, list, default=[])
    granularities: list[str] = [given] if isinstance(given, str) else given
    if not set(granularities) <= set(_GRANULARITIES):
        raise BadParameter(name, f"{quote(name)} takes {listing(_GRANULARITIES)}, got {quote(given)}")
    if "word" in granularities and response_format != "verbose_json":
        raise BadParameter(name, f"{quote(name)} with 'word' needs the response_format 'verbose_json'")
    return granularities or ["segment"]


def _take_temperature(body: OpenAiBody) -> float:
    temperature = body.take("temperature", default=0.0)
    if type(temperature) is not float or not 0 <= temperature <= 1:
        raise BadParameter("temperature", f"'temperature' must be a number from 0 to 1, got {quote(temperature)}")
    return temperature


def _check_model(model: LoadedModel, inputs: Json) -> None:
    """Checks that the model turns audio into text, and has each of the `inputs`. Raises BadParameter."""
    signature = model.signature
    audio = signature.inputs.get("audio")
    if not (audio and audio.datatype is datatypes.BYTES and "text_output" in signature.outputs):
        needs = "that takes the string input 'audio' and the output 'text_output', as in --hub openai/whisper-tiny"
        raise BadParameter("model", f"model {quote(model.name)} transcribes no audio: {needs}")
    for name in inputs.keys() - signature.inputs.keys():
        problem = f"model {quote(model.name)} has no input {quote(name)}, which this request needs"
        raise BadParameter(_PARAMETERS.get(name, name), problem)


class _Transcript:
    """What a model's responses add up to. Each has the next piece of the text, and its segments and words."""

    def __init__(self) -> None:
        self.text = self.language = ""
        self.duration: float | None = None
        self.timed: dict[str, list[Json]] = {"segments": [], "words": []}

    def add(self, outputs: Outputs) -> str:
        """Takes in a response, and returns its text."""
        values = {name: array.flat[0] for name, array in outputs.items() if array.size}
        piece = _to_text(values.get("text_output", ""))
        self.text += piece
        self.language = _to_text(values.get("language", self.language))
        if "duration" in values:
            self.duration = round(float(values["duration"]), 3)
        for name in self.timed.keys() & values.keys():
            self.timed[name] += msgspec.json.decode(values[name])
        return piece

    def usage(self) -> Json:
        return {} if self.duration is None else {"usage": {"type": "duration", "seconds": math.ceil(self.duration)}}

    def verbose(self, task: str, granularities: list[str]) -> Json:
        timed = {f"{name}s": self.timed[f"{name}s"] for name in granularities}
        language = "english" if task == "translate" else self.language  # as in OpenAI's API, that of the text
        return {"task": task, "language": language, "duration": self.duration, "text": self.text} | timed | self.usage()


def _to_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


async def _events(transcript: _Transcript, responses: AsyncIterator[Outputs]) -> AsyncIterator[Json]:
    async for outputs in responses:
        if piece := transcript.add(outputs):
            yield {"type": "transcript.text.delta", "delta": piece}
    yield {"type": "transcript.text.done", "text": transcript.text}


def _subtitles(transcript: _Transcript, is_vtt: bool) -> str:
    """Returns a WebVTT or SubRip file, with a cue for each segment."""

    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}".replace(".", "." if is_vtt else ",")

    cues = ["WEBVTT"] * is_vtt
    for number, segment in enumerate(transcript.timed["segments"], 1):
        times = f"{clock(segment['start'])} --> {clock(segment['end'])}"
        text = " ".join(segment["text"].split())  # an empty line would end the cue
        cues.append(f"{times}\n{html.escape(text, quote=False)}" if is_vtt else f"{number}\n{times}\n{text}")
    return "".join(f"{cue}\n\n" for cue in cues)
