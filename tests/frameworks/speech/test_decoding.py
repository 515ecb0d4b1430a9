"""Audio files to samples, and samples to Whisper's features."""

import io
import socket
import wave

import av
import numpy as np
import pytest
import torch
import transformers

from despina.core.errors import Code, ServingError
from despina.runtime.backends.hub import audio
from despina.runtime.backends.hub.spectrogram import Spectrogram
from tests.frameworks.speech.recordings import RATE, encode

TONE = np.sin(np.arange(2 * RATE) * 2 * np.pi * 440 / RATE) / 2


def decode(file, max_seconds=60):
    return np.concatenate([*audio.decode_audio(file, RATE, max_seconds)])


def refusal(file, max_seconds=60):
    with pytest.raises(ServingError) as raised:
        decode(file, max_seconds)
    assert raised.value.code is Code.INVALID_ARG
    return raised.value.message


def plain_wav(samples, rate=RATE, channels=1):
    """Returns a WAV file that does not say which speaker each channel is for."""
    with wave.open(file := io.BytesIO(), "wb") as output:
        output.setparams((channels, 2, rate, 0, "NONE", ""))
        output.writeframes(np.repeat(np.int16(samples * 32767), channels).tobytes())
    return file.getvalue()


def assert_is_the_tone(samples, seconds=2):
    middle = samples[RATE // 2 : RATE // 2 + RATE]
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.2)
    assert np.abs(np.fft.rfft(middle)).argmax() == 440
    assert middle.std() == pytest.approx(TONE.std(), rel=0.1)


@pytest.mark.parametrize(
    "form",
    [
        ("wav", "pcm_s24le", 96_000, "7.1"),
        ("wav", "pcm_f32le", 44_100, "stereo"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("aiff", "pcm_s16be", 22_050, "mono"),
        ("mp3", "libmp3lame", 44_100, "stereo"),
        ("mpeg", "mp2", 44_100, "stereo"),
        ("flac", "flac", 48_000, "5.1"),
        ("ogg", "libopus", 48_000, "mono"),
        ("ipod", "aac", 44_100, "stereo"),
        ("adts", "aac", 24_000, "mono"),
        ("webm", "libopus", 48_000, "stereo"),
    ],
    ids=str,
)
def test_every_format_rate_and_layout_gives_the_same_sound(form):
    assert_is_the_tone(decode(encode(TONE, *form)))


@pytest.mark.parametrize("channels", [1, 2, 3, 12])
def test_channels_without_a_layout_are_mixed(channels):
    assert_is_the_tone(decode(plain_wav(TONE, channels=channels)))


def test_a_video_gives_its_sound():
    with av.open(file := io.BytesIO(), "w", "mp4") as output, av.open(io.BytesIO(encode(TONE))) as source:
        video, sound = output.add_stream("mpeg4", 1, width=64, height=64), output.add_stream("aac", RATE, layout="mono")
        output.mux([*video.encode(av.VideoFrame(64, 64, "yuv420p")), *video.encode(None)])
        output.mux([packet for frame in (*source.decode(audio=0), None) for packet in sound.encode(frame)])
    assert_is_the_tone(decode(file.getvalue()))


def test_joined_files_may_differ_in_rate_and_a_cut_one_gives_what_it_has():
    first, second = encode(TONE, "mp3", "libmp3lame", 44_100, "stereo"), encode(TONE, "mp3", "libmp3lame", 22_050)
    assert_is_the_tone(decode(first + second), seconds=4)
    for whole in (first, encode(TONE), encode(TONE, "webm", "libopus", 48_000), encode(TONE, "flac", "flac")):
        assert RATE // 2 < len(decode(whole[: len(whole) * 7 // 8])) < 2 * RATE


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (b"not audio " * 100, "cannot be decoded as audio"),
        (encode(TONE)[:30], "cannot be decoded as audio"),
        (plain_wav(TONE[:0]), "no samples"),
        (plain_wav(TONE[:20], rate=1), "1 samples a second"),
        (plain_wav(TONE, rate=10**9), "1000000000 samples a second"),
        (encode(TONE * np.nan, codec="pcm_f32le"), "not numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(file, words):
    assert words in refusal(file)


def test_a_list_of_files_or_urls_opens_none_of_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(encode(TONE))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"
        for name in ("other.wav", f"http://127.0.0.1:{listener.getsockname()[1]}/other.wav"):
            for text in (f"ffconcat version 1.0\nfile {name}\n", playlist.format(name)):
                assert "cannot be decoded as audio" in refusal(text.encode())
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_small_file_of_long_audio_is_refused_before_it_is_decoded(monkeypatch):
    file = encode(np.zeros(90 * RATE), "flac", "flac")
    assert len(decode(file, 90)) == 90 * RATE
    with monkeypatch.context() as patch:
        patch.delattr(audio, "_frames")
        assert "longer than 60 seconds" in refusal(file)

    monkeypatch.setattr(audio, "_check_stated_length", lambda *_: ())  # as when the packets understate it
    assert "longer than 60 seconds" in refusal(file)


@pytest.mark.parametrize("count", [1, 5 * RATE, 30 * RATE, 30 * RATE + 1, 30 * RATE + 160, 95 * RATE + 77])
def test_the_features_are_those_of_transformers(count):
    samples = np.float32(np.random.default_rng(0).normal(size=count) * np.geomspace(1e-7, 1, count))
    extractor = transformers.WhisperFeatureExtractor()
    whole = {"truncation": False, "padding": "longest"} if count > 30 * RATE else {}
    (expected,) = extractor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features

    spectrogram = Spectrogram(extractor)
    for start in range(0, count, 4099):
        spectrogram.add(samples[start : start + 4099])
    spectrogram.finish()

    windows = torch.cat([spectrogram.window(start) for start in range(0, spectrogram.frames, 3000)], dim=1)
    torch.testing.assert_close(windows[:, : spectrogram.frames], expected)
    assert not windows[:, spectrogram.frames :].any()
