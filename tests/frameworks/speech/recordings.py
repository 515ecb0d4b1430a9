"""Speech from eSpeak NG, and audio files in every format."""

import functools
import io
import subprocess

import av
import numpy as np

from tests.support.installing import require

RATE = 16_000


@functools.cache
def speak(text, voice="en-us"):
    """Returns FP32 samples at RATE, which a WAV file of 16 bits holds exactly."""
    require("espeak-ng")
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    resampler = av.AudioResampler("s16", "mono", RATE)
    with av.open(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout)) as container:
        frames = [each for frame in (*container.decode(audio=0), None) for each in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]) / np.float32(32768)


def encode(samples, container="wav", codec="pcm_s16le", rate=RATE, layout="mono", source_rate=RATE):
    """Returns a file with the same sound on each channel."""
    channels = av.AudioLayout(layout).nb_channels
    frame = av.AudioFrame.from_ndarray(np.repeat(np.float32(samples), channels)[None], "flt", layout)
    frame.sample_rate, frame.pts = source_rate, 0
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
