"""Whisper behind OpenAI's audio routes, KServe and BLS, beside transformers' own results."""

import functools
import json
import os
import re
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers
import tritonclient.grpc
import tritonclient.http

from tests.frameworks.llm.tiny_models import llm_model, require_download
from tests.frameworks.speech.recordings import RATE, encode, speak
from tests.support.installing import require
from tests.support.repositories import python_model
from tests.support.server import wait_for

# The client calls translations deprecated.
pytestmark = [pytest.mark.timeout(600), pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

WHISPER, ENGLISH_ONLY = "openai/whisper-tiny", "openai/whisper-tiny.en"
HELLO = "Hello. What time does the museum open?"
GERMAN = "Guten Morgen. Ich habe eine Frage."
STORY = (
    "There was once a little house by the river. An old man lived there with his dog. Every morning they went for a "
    "walk in the forest. One day they found a small box under a tree. It was full of letters from many years ago. The "
    "man took them home and read them all night long. In the morning he wrote a letter of his own. Then he put it in "
    "the box, and carried the box back to the tree. The dog was very happy, and so was the man. That is the end of the "
    "story."
)
AUDIO_TO_TEXT = """
input { name: "audio" data_type: TYPE_STRING dims: [1] }
output { name: "text_output" data_type: TYPE_STRING dims: [1] }
"""
CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        call = {"model_name": "whisper-tiny", "requested_output_names": ["text_output"]}
        return [pb_utils.InferenceRequest(inputs=each.inputs(), **call).exec() for each in requests]
"""
DIGEST = """
import zlib

class TritonPythonModel:
    def execute(self, requests):
        text = str(zlib.crc32(requests[0].inputs()[0].as_numpy().item()))
        return [pb_utils.InferenceResponse([pb_utils.Tensor("text_output", np.array([[text]], object))])]
"""


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On a busy machine, the reference's threads would spend most of their time waiting for each other."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(count)


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    require_download(WHISPER)
    require_download(ENGLISH_ONLY)
    models = tmp_path_factory.mktemp("models")
    options = "max_audio_seconds: 20\noverride_generation_config: {alignment_heads: null}"
    llm_model(models, "english", f"model: {ENGLISH_ONLY}\n{options}")
    python_model(models, "caller", AUDIO_TO_TEXT, CALLER)
    python_model(models, "digest", f"max_batch_size: 1 {AUDIO_TO_TEXT}", DIGEST)
    return serve_for_module(models, "--hub", WHISPER, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"http://{server.http_address}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def transcribe(client):
    def transcribe(audio, model=WHISPER, **options):
        file = encode(speak(audio)) if isinstance(audio, str) else audio
        return client.audio.transcriptions.create(file=("any.wav", file), model=model, **options)

    return transcribe


@functools.cache
def reference(source):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    return model, transformers.AutoProcessor.from_pretrained(source)


def generate(samples, source=WHISPER, **options):
    model, processor = reference(source)
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
    inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
    return model.generate(**inputs, **options)


def text_of(tokens, source=WHISPER):
    return reference(source)[1].decode(tokens, skip_special_tokens=True)


@functools.cache
def expected(text, voice="en-us", source=WHISPER, **options):
    return text_of(generate(speak(text, voice), source, **options)[0], source).strip()


def test_requests_of_every_kind_at_once_get_what_transformers_gives_each_alone(server, client, transcribe):
    german, silence = encode(speak(GERMAN, "de")), np.zeros(RATE, np.float32)
    prompt, translate = "hello, what time", client.audio.translations.create
    prompt_ids = reference(WHISPER)[1].get_prompt_ids(prompt, return_tensors="pt")
    calls = [
        (expected(HELLO), lambda: transcribe(HELLO)),
        (expected(HELLO), lambda: transcribe(HELLO, language="en-US", temperature=1e-5)),
        (expected(HELLO, prompt_ids=prompt_ids), lambda: transcribe(HELLO, prompt=prompt)),
        (expected(GERMAN, "de", language="de"), lambda: transcribe(german, language="German")),
        (
            expected(GERMAN, "de", task="translate"),
            lambda: translate(file=german, model=WHISPER),
        ),
        (text_of(generate(silence)[0]).strip(), lambda: transcribe(encode(silence))),
    ]

    with ThreadPoolExecutor(8) as pool:
        replies = [pool.submit(call) for _, call in calls]
        bad = pool.submit(transcribe, b"RIFF, but no audio")

    assert [reply.result().text for reply in replies] == [text for text, _ in calls]
    assert "cannot be decoded as audio" in bad.exception().message
    assert expected(HELLO) != expected(HELLO, prompt_ids=prompt_ids)
    assert "does the museum open" in expected(HELLO)
    assert replies[0].result().usage.seconds == np.ceil(len(speak(HELLO)) / RATE)
    assert "whisper-tiny" in [each.id for each in client.models.list()]
    assert "Traceback" not in server.log


def test_long_audio_is_transcribed_whole_and_streams_by_the_window(transcribe):
    assert len(speak(STORY)) > 32 * RATE
    (segments,) = generate(speak(STORY), return_timestamps=True, return_segments=True)["segments"]

    with ThreadPoolExecutor(2) as pool:
        streamed = pool.submit(lambda: list(transcribe(STORY, stream=True)))
        reply = transcribe(STORY, response_format="verbose_json")

    assert [(each.id, each.start, each.end, each.text) for each in reply.segments] == [
        (number, round(float(each["start"]), 2), round(float(each["end"]), 2), text_of(each["tokens"]))
        for number, each in enumerate(segments)
    ]
    assert "story" in reply.text[-20:]
    assert (reply.language, reply.duration) == ("english", pytest.approx(len(speak(STORY)) / RATE, abs=1e-3))
    assert all(
        -1 < each.avg_logprob < 0 < each.no_speech_prob < 0.6 < each.compression_ratio for each in reply.segments
    )
    *deltas, done = streamed.result()
    assert len(deltas) == len({each.seek for each in reply.segments}) > 1
    assert "".join(each.delta for each in deltas) == done.text == reply.text


def test_words_have_the_times_that_the_pipeline_gives(transcribe):
    pipeline = transformers.pipeline("automatic-speech-recognition", WHISPER, device="cpu")
    chunks = pipeline(speak(HELLO), return_timestamps="word", generate_kwargs={"num_beams": 1})["chunks"]

    reply = transcribe(HELLO, response_format="verbose_json", timestamp_granularities=["word"])

    assert [(each.word, (each.start, each.end)) for each in reply.words] == [
        (each["text"].strip(), each["timestamp"]) for each in chunks
    ]
    assert reply.segments is None


def test_silence_is_marked_as_such(transcribe):
    segments = transcribe(encode(np.zeros(RATE)), response_format="verbose_json").segments
    assert min(each.no_speech_prob for each in segments) > 0.6


def test_text_and_subtitles(transcribe):
    with ThreadPoolExecutor(4) as pool:
        formats = ("text", "srt", "vtt", "verbose_json")
        text, srt, vtt, verbose = pool.map(lambda each: transcribe(HELLO, response_format=each), formats)

    assert text == expected(HELLO) + "\n"
    times = [f"00:00:{each.start:06.3f} --> 00:00:{each.end:06.3f}" for each in verbose.segments]
    cues = [*zip(times, (each.text.strip() for each in verbose.segments), strict=True)]
    assert vtt == "WEBVTT\n\n" + "".join(f"{time}\n{words}\n\n" for time, words in cues)
    assert srt == "".join(f"{n}\n{time.replace('.', ',')}\n{words}\n\n" for n, (time, words) in enumerate(cues, 1))


def test_curl_sends_a_browsers_recording(server, tmp_path):
    require("curl")
    (tmp_path / "ré cord.webm").write_bytes(encode(speak(HELLO), "webm", "libopus", 48_000, "stereo"))
    fields = ["file=@ré cord.webm", "model=whisper-tiny", "language=", "stream=false", f"prompt={'Hello. ' * 3000}"]
    command = ["curl", "-sS", f"{server.http_address}/v1/audio/transcriptions", *(f"-F{each}" for each in fields)]

    assert "museum" in json.loads(subprocess.check_output(command, cwd=tmp_path))["text"]


def test_an_english_only_checkpoint(client, transcribe):
    assert transcribe(HELLO, "english", language="en").text == expected(HELLO, source=ENGLISH_ONLY)
    with pytest.raises(openai.BadRequestError, match="knows only English, got the language 'de'"):
        transcribe(HELLO, "english", language="de")
    with pytest.raises(openai.BadRequestError, match="cannot translate"):
        client.audio.translations.create(file=encode(speak(HELLO)), model="english")
    with pytest.raises(openai.BadRequestError, match="no alignment_heads"):
        transcribe(HELLO, "english", response_format="verbose_json", timestamp_granularities=["word"])
    with pytest.raises(openai.BadRequestError, match="longer than 20 seconds"):
        transcribe(STORY, "english")


@pytest.mark.parametrize(("protocol", "model"), [("http", "whisper-tiny"), ("grpc", "caller")])
def test_kserve_and_bls(server, protocol, model):
    audio = getattr(tritonclient, protocol).InferInput("audio", [1], "BYTES")
    audio.set_data_from_numpy(np.array([encode(speak(HELLO))], object))

    assert server.client(protocol).infer(model, [audio]).as_numpy("text_output")[0].decode() == expected(HELLO)


def test_a_long_request_lets_a_short_one_pass_and_stops_when_its_client_leaves(server, transcribe):
    def cancelled():
        return sum(map(int, re.findall(r"request_failure{.*whisper-tiny.*CANCELED.*} (\d+)", server.metrics())))

    window = np.pad(speak(HELLO), (0, 30 * RATE))[: 30 * RATE]
    with transcribe(encode(np.tile(window, 50)), stream=True, language="en") as events:
        next(events)
        assert transcribe(HELLO).text == expected(HELLO)
        assert not cancelled()

    wait_for(cancelled, "the request to be cancelled")
    workers = server.workers()
    wait_for(lambda: not any(each.cpu_percent(0.1) > 10 for each in workers), "the workers to rest", seconds=10)


@pytest.mark.parametrize(
    ("options", "parameter", "words"),
    [
        ({"audio": b""}, "file", "must not be empty"),
        ({"response_format": "diarized_json"}, "response_format", "must be one of"),
        ({"response_format": "srt", "stream": True}, "stream", "gives only text"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities", "needs the response_format"),
        ({"timestamp_granularities": ["letter"]}, "timestamp_granularities", "letter"),
        ({"temperature": 2}, "temperature", "from 0 to 1"),
        ({"temperature": float("nan")}, "temperature", "from 0 to 1"),
        ({"include": ["logprobs"]}, "include", "not supported"),
        ({"chunking_strategy": {"type": "server_vad"}}, "chunking_strategy[type]", "not supported"),
        ({"prompt": "a" * 70_000}, "prompt", "the limit is 65536"),
        ({"prompt": "<|endoftext|>"}, None, "special token"),
        ({"language": "Klingon"}, None, "'Klingon' is not one of this model's; leave it out"),
        ({"model": "digest", "language": "en"}, "language", "has no input 'language'"),
        ({"model": "digest", "response_format": "srt"}, "response_format", "has no input 'timestamps'"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(transcribe, options, parameter, words):
    with pytest.raises(openai.BadRequestError, match=words) as raised:
        transcribe(**{"audio": b"any"} | options)
    assert raised.value.param == parameter


def part(name, content):
    return b'--B\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n' % (name, content)


@pytest.mark.parametrize(
    ("content_type", "body", "words"),
    [
        ("application/json", b"{}", "must be multipart/form-data"),
        ("multipart/form-data", part(b"file", b"a"), "with a boundary"),
        (None, b"", "not valid multipart"),
        (None, part(b"file", b"a"), "ends before its closing boundary"),
        (None, b"--B\r\nno header\r\n\r\n\r\n--B--", "not valid multipart"),
        (None, b"--B\r\n\r\na\r\n--B--", "has no name"),
        (None, part(b"file", b"a") * 2 + b"--B--", "'file' is given twice"),
        (None, part(b"a", b"a") + part(b"a[]", b"a") + b"--B--", "'a' is given twice"),
        (None, part(b"audio", b"\xff") + b"--B--", "an upload must be named 'file'"),
        (None, part(b"a[]", b"a") * 10_000 + b"--B--", "over 64 parts"),
        (None, part(b"file", b"a") + b"--B--", "'model' is required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_form_is_refused(server, content_type, body, words):
    headers = {"Content-Type": content_type or "multipart/form-data; boundary=B"}
    reply = server.post("/v1/audio/transcriptions", body, headers)
    assert (reply.status, words in reply.error["message"]) == (400, True), reply.error


def test_a_model_of_ones_own_gets_a_large_upload_unchanged(transcribe):
    file = np.random.default_rng(0).bytes(20 << 20) + b"\r\n--" * (1 << 20)
    assert transcribe(file, "digest").text == str(zlib.crc32(file))


def test_whisper_makes_no_embeddings(server):
    reply = server.post("/v1/embeddings", {"model": "whisper-tiny", "input": "a"})
    assert reply.status == 400 and "makes no embeddings" in reply.json()["error"]["message"]


def test_a_locale_whose_language_whisper_spells_otherwise(transcribe):
    assert transcribe(HELLO, language="nb-NO", response_format="verbose_json").language == "norwegian"
