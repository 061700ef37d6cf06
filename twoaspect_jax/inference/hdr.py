"""HDR video frames, as phones record them, to the colours of an ordinary picture.

The transfer functions are those of ITU-R BT.2100. FFmpeg's own mapping takes seconds to set up.
"""

from functools import cache

import cv2
import numpy as np

PQ, HLG, BT2020 = 16, 18, 9  # their numbers in a video's colour tags
WHITE, HLG_PEAK, PQ_PEAK = 203, 1000, 10_000  # nits; BT.2408 puts paper white at 203
KNEE = 0.85  # of white; above it, highlights are compressed instead of clipped
LUMINANCE = np.array([[0.2627, 0.6780, 0.0593]], np.float32)
BT2020_TO_SRGB = np.array(
    [(1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)], np.float32
)
STRIP = 16  # rows at a time, so that they stay in the processor's cache
LEVELS, BRIGHTEST = 2**16, 8  # light is looked up in this many steps, up to this many whites


def to_srgb(pixels: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """From uint16 [height, width, 3] to uint8."""
    strips = (pixels[top : top + STRIP] for top in range(0, len(pixels), STRIP))
    return np.concatenate([_map(strip, transfer, primaries) for strip in strips])


def _map(pixels: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    light = _light_table(transfer).take(pixels)
    if transfer == HLG:  # it holds the scene's light, which a display raises to the power 1.2
        gain = cv2.transform(light, LUMINANCE) ** 0.2 * (HLG_PEAK / WHITE)
        light *= cv2.merge([gain] * 3)
    if primaries == BT2020:
        light = cv2.transform(light, BT2020_TO_SRGB)
    light *= (LEVELS - 1) / BRIGHTEST
    return _srgb_table().take(light.clip(0, LEVELS - 1, out=light).astype(np.uint16))


@cache
def _light_table(transfer: int) -> np.ndarray:
    signal = np.linspace(0, 1, LEVELS)
    if transfer == HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, bright).astype(np.float32)
    root = signal ** (1 / 78.84375)
    light = ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    return (light * PQ_PEAK / WHITE).astype(np.float32)


@cache
def _srgb_table() -> np.ndarray:
    light = np.linspace(0, BRIGHTEST, LEVELS)
    excess, room = (light - KNEE).clip(0), 1 - KNEE
    light = light.clip(0, KNEE) + room * excess / (excess + room)
    signal = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.rint(255 * signal).astype(np.uint8)
