#!/usr/bin/env python3
"""Writes class folders of JPEG files that take as much decoding as photographs do."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = 4


def picture(random: np.random.Generator, width: int, height: int) -> Image.Image:
    """Noise whose amplitude falls with its frequency, as a natural scene's does."""
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)).clip(min=1 / width)
    planes = np.fft.irfft2(np.fft.rfft2(random.normal(size=(3, height, width))) / frequency, (height, width))
    contrast = np.array([55, 12, 12])[:, None, None] / planes.std()
    levels = (128 + planes * contrast).clip(0, 255).astype(np.uint8)
    return Image.merge("YCbCr", [Image.fromarray(plane) for plane in levels])


def write_photos(folder: Path, count: int, width: int, height: int, copies: int = 1) -> None:
    random = np.random.default_rng(0)
    for number in range(count):
        path = folder / str(number % CLASSES) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(random, width, height).save(path, quality=90)
        for copy in range(1, copies):
            path.with_stem(f"{number}-{copy}").hardlink_to(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=512)
    parser.add_argument("--size", type=int, nargs=2, default=[500, 375], metavar=("WIDTH", "HEIGHT"))
    arguments = parser.parse_args()
    write_photos(arguments.folder, arguments.count, *arguments.size)
