"""Decodes an audio file, a little at a time, to samples of one channel at one rate."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from despina.core.errors import ServingError, invalid
from despina.core.tensors import Array

_FFMPEG_OPTIONS = {
    # FFmpeg tells a format by its content, and some formats, such as playlists, name further files or URLs to open.
    "format_whitelist": "wav,w64,aiff,caf,au,mp3,aac,amr,flac,ogg,mov,matroska,asf,mpeg",
    "protocol_whitelist": "none",
    "max_pixels": "1",  # it would decode a cover or a frame of video, of whatever size
}
_FORMATS = "WAV, MP3, FLAC, Ogg, M4A, MP4 or WebM"
_LOWEST_RATE, _HIGHEST_RATE = 1000, 768_000  # beyond these, resampling one frame can take gigabytes
_CODEC_PADDING_SECONDS = 0.5
_NO_SAMPLES = np.empty(0, np.float32)


def decode_audio(file: bytes, rate: int, max_seconds: int) -> Iterator[Array]:
    """Yields the file's first audio track in blocks of FP32 samples. Raises ServingError if the file is at fault.

    Each block takes little time, and may be empty, so the caller can do other work between them.
    """
    try:
        yield from _check_stated_length(file, max_seconds)
        count = 0
        for block in _resample(_frames(file), rate):
            count += len(block)
            _check_length(count / rate, max_seconds)  # the packets may understate it
            yield block
    except av.FFmpegError as error:
        raise _not_audio(error.strerror) from None
    if not count:
        raise invalid("the audio file has no samples that can be decoded")


def _not_audio(reason: str) -> ServingError:
    return invalid(f"the file cannot be decoded as audio ({reason}); send {_FORMATS}")


def _check_length(seconds: float, max_seconds: int) -> None:
    if seconds > max_seconds + _CODEC_PADDING_SECONDS:
        raise invalid(f"the audio is longer than {max_seconds} seconds; split it, or raise max_audio_seconds")


def _packets(file: bytes) -> Iterator[Any]:
    """Yields the packets of the first audio track."""
    with av.open(io.BytesIO(file), "r", options=_FFMPEG_OPTIONS, metadata_errors="ignore") as container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise _not_audio("it has no audio track in a known codec")
        yield from container.demux(container.streams.audio[0])


def _check_stated_length(file: bytes, max_seconds: int) -> Iterator[Array]:
    """Adds up the packets' durations, which takes no decoding. A header's duration can be missing or a guess."""
    seconds = 0.0
    for packet in _packets(file):
        if packet.duration and (unit := packet.time_base):
            seconds += packet.duration * unit.numerator / unit.denominator
            _check_length(seconds, max_seconds)
        yield _NO_SAMPLES


def _frames(file: bytes) -> Iterator[Any]:
    """Yields the decoded frames, and None for a damaged packet, which is left out as FFmpeg's own program does."""
    for packet in _packets(file):
        frames = [None]
        with contextlib.suppress(av.InvalidDataError):
            frames = packet.decode()
        yield from frames


def _resample(frames: Iterator[Any], rate: int) -> Iterator[Array]:
    """Yields each frame's samples at `rate`. Files that were joined can change their rate and channels midway."""
    resampler, form = av.AudioResampler(), None
    for frame in frames:
        if frame is None:
            yield _NO_SAMPLES
            continue
        if form != (form := (frame.sample_rate, frame.format.name, frame.layout.name)):
            if not _LOWEST_RATE <= frame.sample_rate <= _HIGHEST_RATE:
                problem = f"the audio has {frame.sample_rate} samples a second"
                raise invalid(f"{problem}; resample it to from {_LOWEST_RATE} to {_HIGHEST_RATE}")
            yield _mix(resampler.resample(None))
            resampler = av.AudioResampler("flt", rate=rate)
        frame.pts = None
        yield _mix(resampler.resample(frame))
    yield _mix(resampler.resample(None))


def _mix(frames: list[Any]) -> Array:
    """Returns the mean of the channels. FFmpeg's own mixing needs to know where each one's speaker stands."""
    blocks = [frame.to_ndarray().reshape(frame.samples, -1) for frame in frames if frame and frame.samples]
    if not blocks:
        return _NO_SAMPLES
    samples = np.concatenate(blocks)
    if not np.abs(samples).max() < 1e9:
        raise invalid("the audio has samples that are infinite or not numbers; they should be from -1 to 1")
    mixed: Array = samples.mean(axis=1)
    return mixed
