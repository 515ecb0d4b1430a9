"""Whisper's log-mel spectrogram, computed as the samples come."""

from typing import Any

import numpy as np
import torch

from despina.core.tensors import Array

_DYNAMIC_RANGE = 8.0  # in powers of ten, below the loudest value of the whole recording


class Spectrogram:
    """The features that a WhisperFeatureExtractor gives for a whole recording, without holding its samples.

    The extractor needs all of them at once, and over a gigabyte for an hour.
    """

    def __init__(self, extractor: Any) -> None:
        self.samples = 0
        self.frames = 0  # at least a window's, once it is finished
        self._extractor = extractor
        self._filters = torch.from_numpy(extractor.mel_filters).float().T
        self._pending: list[Array] = []
        self._pending_count = 0
        self._pieces: list[torch.Tensor] = []
        self._features = torch.empty(0)

    def add(self, samples: Array) -> None:
        if len(samples):
            self.samples += len(samples)
            self._pending.append(samples)
            self._pending_count += len(samples)
            if self._pending_count > self._extractor.n_samples:
                self._transform(is_last=False)

    def finish(self) -> None:
        """Transforms the last samples. Less than one window is filled up with silence."""
        self._pending.append(np.zeros(max(self._extractor.n_samples - self.samples, 0), np.float32))
        self._transform(is_last=True)
        features = torch.cat(self._pieces, dim=1)[:, :-1]
        self._pieces, self._pending = [], []
        self._features = features.clamp_(min=features.max() - _DYNAMIC_RANGE).add_(4.0).div_(4.0)
        self.frames = features.shape[1]

    def window(self, start: int) -> torch.Tensor:
        """Returns the 30 seconds from the frame `start`, with zeros past the end."""
        size = self._extractor.nb_max_frames
        features = self._features[:, start : start + size]
        return torch.nn.functional.pad(features, (0, size - features.shape[1]))

    def _transform(self, is_last: bool) -> None:
        """Turns the pending samples into frames, and keeps those that the next frame overlaps."""
        size, hop = self._extractor.n_fft, self._extractor.hop_length
        margins = (0 if self._pieces else size // 2, size // 2 if is_last else 0)
        samples = np.pad(np.concatenate(self._pending), margins, mode="reflect")
        hann = torch.hann_window(size)
        spectrum = torch.stft(torch.from_numpy(samples), size, hop, window=hann, center=False, return_complex=True)
        self._pieces.append((self._filters @ (spectrum.abs() ** 2).contiguous()).clamp_(min=1e-10).log10_())
        rest = samples[spectrum.shape[1] * hop :].copy()
        self._pending, self._pending_count = [rest], len(rest)
