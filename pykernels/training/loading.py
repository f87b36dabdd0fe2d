"""Turns image files into batches. Pillow releases the GIL, so threads do the work."""

import hashlib
import math
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from ..models import Preprocessing, images
from ..models.inputs import InputError, printable, some
from .machine import Machine

CACHE_BYTES = 2 << 30  # for all the processes of one machine
_SMALLEST_AREA, _WIDEST_ASPECT = 0.5, 4 / 3  # of a random crop
_CHECKED_AT_ONCE = 256

# An image, and the seed of its random crop or None for the centre.
Request = tuple[Path, str | None]


class Loader:
    """Keeps decoded images while they fit in `cache_bytes`, which never changes a result."""

    def __init__(
        self, preprocessing: Preprocessing, machine: Machine, cache_bytes: int, flip: bool = False
    ) -> None:
        self.preprocessing, self.machine, self.flip = preprocessing, machine, flip
        self._pool = ThreadPoolExecutor(machine.loading_threads)
        self._cache: dict[tuple[Path, bool], Image.Image] = {}
        self._room, self._lock = cache_bytes, threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _decoded(self, path: Path, whole: bool) -> Image.Image:
        """The whole image, no larger than random crops need, or else its centre crop."""
        if (image := self._cache.get((path, whole))) is not None:
            return image
        if whole:
            side = math.ceil(max(self.preprocessing.size) / math.sqrt(_SMALLEST_AREA))
            image = images.read(path, side)
            if (scale := side / min(image.size)) < 1:
                size = (round(image.width * scale), round(image.height * scale))
                image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
        else:
            # At twice the final size, a reduced decoding is as good as a full one.
            image = images.read(path, 2 * max(self.preprocessing.resize))
            image = images.center_crop(image, self.preprocessing)
        image.info = {}  # metadata can be larger than the pixels
        with self._lock:
            if (cost := 4 * image.width * image.height) <= self._room:
                self._cache[path, whole] = image
                self._room -= cost
        return image

    def _fill(self, pixels: np.ndarray[Any, Any], request: Request) -> None:
        path, seed = request
        image = self._decoded(path, whole=seed is not None)
        if seed is not None:
            draws = random.Random(seed)
            image = images.cut(image, _random_box(image, draws), self.preprocessing)
            if self.flip and draws.random() < 0.5:
                image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels[...] = np.asarray(image)

    def batches(self, batches: Sequence[Sequence[Request]]) -> Iterator[Tensor]:
        """Normalised, channels-last and on the device."""
        device, pending = self.machine.device, []
        # A GPU computes while the next batches load. On the CPU that would stall the kernels.
        ahead = 0 if device.type == "cpu" else 2
        for index in range(len(batches) + ahead):
            if index < len(batches):
                shape = (len(batches[index]), *self.preprocessing.size, 3)
                pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
                pending.append((pixels, self._pool.map(self._fill, pixels.numpy(), batches[index])))
            if index >= ahead:
                pixels, jobs = pending.pop(0)
                list(jobs)
                yield self.preprocessing.normalize(pixels.to(device, non_blocking=True))

    def check(self, whole: Sequence[Path], cropped: Sequence[Path]) -> dict[Path, str]:
        """Decodes every image now, so that none fails hours later. Gives each file's SHA-256."""
        paths, is_whole = [*whole, *cropped], set(whole)

        def header(path: Path) -> str:
            with images.opened(path):
                return ""

        def contents(path: Path) -> str:
            self._decoded(path, path in is_whole)
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

        self._on_each(header, paths, "Opening images")  # so that one too large is refused at once
        return dict(zip(paths, self._on_each(contents, paths, "Checking images"), strict=True))

    def _on_each(self, work: Callable[[Path], str], paths: list[Path], title: str) -> list[str]:
        problems = []

        def attempt(path: Path) -> str:
            try:
                return work(path)
            except InputError as error:
                problems.append(printable(error))
                return ""

        results: list[str] = []
        with tqdm(total=len(paths), desc=title, unit="image", leave=False, delay=1) as progress:
            for start in range(0, len(paths), _CHECKED_AT_ONCE):
                results += self._pool.map(attempt, paths[start : start + _CHECKED_AT_ONCE])
                progress.update(len(results) - start)
        if problems:
            listed = some(sorted(problems), 20, "\n  ")
            raise InputError(f"{len(problems)} of the images cannot be used:\n  {listed}")
        return results


def _random_box(image: Image.Image, draws: random.Random) -> tuple[float, float, float, float]:
    """In (left, top, right, bottom), and never far from square."""
    area = draws.uniform(_SMALLEST_AREA, 1) * image.width * image.height
    aspect = _WIDEST_ASPECT ** draws.uniform(-1, 1)
    width = min(math.sqrt(area * aspect), image.width, image.height * _WIDEST_ASPECT)
    height = min(math.sqrt(area / aspect), image.height, image.width * _WIDEST_ASPECT)
    left, top = draws.uniform(0, image.width - width), draws.uniform(0, image.height - height)
    return left, top, min(left + width, image.width), min(top + height, image.height)
