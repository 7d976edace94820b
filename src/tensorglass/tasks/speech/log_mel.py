"""Whisper's front end as a PyTorch module, so that it is compiled with the encoder."""

import math
from typing import Any

import torch
from torch import Tensor, nn

# The least power, before its logarithm is taken.
POWER_FLOOR = 1e-10
# Whatever lies more than this many powers of ten below a window's peak is raised to that level.
DYNAMIC_RANGE = 8.0


class LogMel(nn.Module):
    """Turns a window's samples into the log-mel spectrogram that Transformers' `WhisperFeatureExtractor` gives.

    The Fourier transform is a matmul with a windowed basis, which costs a hundredth of even a small encoder.
    """

    basis: Tensor
    filters: Tensor

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.frame_length: int = extractor.n_fft
        self.hop_length: int = extractor.hop_length
        times = torch.arange(self.frame_length, dtype=torch.float64)
        frequencies = torch.arange(self.frame_length // 2 + 1, dtype=torch.float64)
        angles = torch.outer(times, frequencies) * (2 * math.pi / self.frame_length)
        taper = torch.hann_window(self.frame_length, dtype=torch.float64)
        self.register_buffer("basis", (taper[:, None] * torch.cat([angles.cos(), angles.sin()], 1)).float())
        self.register_buffer("filters", torch.tensor(extractor.mel_filters, dtype=torch.float32))

    def forward(self, samples: Tensor) -> Tensor:
        """Compute `[1, mel, frame]` from `[sample]`."""
        margin = self.frame_length // 2
        padded = nn.functional.pad(samples[None], (margin, margin), mode="reflect")[0]
        frames = padded.unfold(0, self.frame_length, self.hop_length)[:-1]
        real, imaginary = (frames @ self.basis).chunk(2, dim=1)
        mel = (real * real + imaginary * imaginary) @ self.filters
        levels = mel.clamp(min=POWER_FLOOR).log10()
        levels = torch.maximum(levels, levels.max() - DYNAMIC_RANGE)
        # This brings speech to about the range from -1 to 1.
        return ((levels + 4) / 4).T[None]
