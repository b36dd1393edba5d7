"""Any collection of images as a stream of equal-sized batches, decoded ahead of their use."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from numbers import Integral
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from PIL import Image

from capsie_hub.errors import CapsIEError
from capsie_hub.images.arrays import Array, as_batch, to_bytes
from capsie_hub.images.cropping import cut_windows
from capsie_hub.images.fit import DETAIL, Resize, detailed_square, fit_image, square_box
from capsie_hub.images.folders import image_files
from capsie_hub.images.read import FULL_SIZE, ImageSource, from_channels_last, read_image

Images: TypeAlias = ImageSource | Iterable["Images"]
OnError = Callable[[str, CapsIEError], None]
FindWindows = Callable[[list[Image.Image]], np.ndarray]

_MAX_THREADS = 8


class ImageBatch(NamedTuple):
    pixels: torch.Tensor  # (N, S, S, 3) uint8; may share memory with the input
    names: list[str | None]  # the path of each image that came from a file
    boxes: torch.Tensor  # (N, 4): the left, top, right and bottom of each square, in its picture's pixels


class _Square(NamedTuple):
    pixels: np.ndarray
    name: str | None
    box: tuple[float, float, float, float]


def image_batches(
    images: Images,
    size: int,
    resize: Resize = "pad",
    *,
    batch_size: int = 64,
    on_error: OnError | None = None,
    find_windows: FindWindows | None = None,
) -> Iterator[ImageBatch]:
    """Batches of at most `batch_size` images, in order. With `on_error`, unreadable files go to it and are skipped.

    With `find_windows`, the squares are cropped to the windows that it returns for them; see `cropping`.
    """
    if not isinstance(batch_size, Integral) or batch_size < 1:
        raise CapsIEError(f"batch_size is {batch_size!r}. It must be a whole number, at least 1.")
    queue = _Queue(size, resize, on_error, find_windows)
    try:
        for name, source in _flatten(images, "images"):
            if not isinstance(source, np.ndarray | torch.Tensor):
                queue.add(source, name)
                yield from queue.batches(batch_size, keep=batch_size)
                continue
            batch = as_batch(source, name)
            if source is images and batch.shape[1:] == (size, size, 3) and find_windows is None:
                for start in range(0, len(batch), batch_size):
                    pixels = np.require(to_bytes(batch[start : start + batch_size], name), requirements=["C", "W"])
                    if min(pixels.strides) < 0:  # a reversed axis of length 1 counts as contiguous
                        pixels = pixels.copy()
                    boxes = torch.tensor([0.0, 0, size, size]).repeat(len(pixels), 1)
                    yield ImageBatch(torch.from_numpy(pixels), [None] * len(pixels), boxes)
                continue
            for index in range(len(batch)):
                queue.add_array(batch[index], f"{name}[{index}]" if source.ndim == 4 else name)
                yield from queue.batches(batch_size, keep=batch_size)
        yield from queue.batches(batch_size, keep=None)
    finally:
        queue.threads.shutdown(cancel_futures=True)


def _flatten(images: Images, name: str) -> Iterator[tuple[str, ImageSource]]:
    """Each file, picture or array in `images`, with what an error message calls it."""
    if isinstance(images, str | os.PathLike):
        yield from ((str(file), file) for file in image_files(images))
    elif isinstance(images, bytes | Image.Image | torch.Tensor) or _is_pixel_array(images):
        yield name, images  # type: ignore[misc]
    elif isinstance(images, bytearray | memoryview):
        yield name, bytes(images)
    elif isinstance(images, io.TextIOBase):
        raise CapsIEError(f"{name} is a file opened as text. Open it with mode 'rb', or pass its path.")
    elif hasattr(images, "read"):
        yield name, images.read()
    elif hasattr(images, "__array__") and getattr(images, "ndim", 0) in (2, 3) and not isinstance(images, np.ndarray):
        yield from _flatten(np.asarray(images), name)  # h5py's, say: iterating would take each row for a picture
    elif hasattr(images, "poses"):
        raise CapsIEError(f"{name} holds a model's features, not images. Give the pictures that they came from.")
    elif isinstance(images, Mapping | set | frozenset):
        raise CapsIEError(f"{name} is a {type(images).__name__}. Give a list, so that each result has its place.")
    else:
        try:
            items = iter(images)
        except TypeError:
            raise CapsIEError(
                f"{name} is of type {type(images).__name__}, not an image. "
                "Give a path, a folder, a PIL image, an array, a tensor, or a list of those."
            ) from None
        for index, item in enumerate(items):
            yield from _flatten(item, f"{name}[{index}]")


def _is_pixel_array(images: object) -> bool:
    """An array of paths or of pictures, or `np.array([])`, is only a list."""
    return isinstance(images, np.ndarray) and images.dtype.kind not in "OU" and images.shape != (0,)


class _Queue:
    """Images in their order: files while threads decode them, the rest already fitted."""

    def __init__(self, size: int, resize: Resize, on_error: OnError | None, find_windows: FindWindows | None) -> None:
        self.size = size
        self.resize = resize
        self.on_error = on_error
        self.find_windows = find_windows
        self.threads = ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1), thread_name_prefix="capsie-decode")
        self.waiting: deque[_Square | tuple[str, Future[_Square]]] = deque()

    def add(self, source: ImageSource, name: str) -> None:
        # Only files wait: an iterator may close its picture, or refill its buffer, as soon as it is advanced.
        if isinstance(source, Path):
            self.waiting.append((name, self.threads.submit(self._read, source, name)))
        else:
            self.waiting.append(self._read(source, name))

    def add_array(self, array: Array, name: str) -> None:
        if array.shape == (self.size, self.size, 3):
            self.waiting.append(_Square(to_bytes(array, name).copy(), None, (0, 0, self.size, self.size)))
        else:
            image = from_channels_last(array, name)
            self.waiting.append(self._fit(image, None, image.size))

    def batches(self, batch_size: int, keep: int | None) -> Iterator[ImageBatch]:
        """Full batches for as long as `keep` images stay in the queue; with None, everything."""
        while len(self.waiting) >= (1 if keep is None else batch_size + keep):
            taken = [self._take() for _ in range(min(batch_size, len(self.waiting)))]
            if squares := [square for square in taken if square is not None]:
                yield self._batch(squares)

    def _batch(self, squares: list[_Square]) -> ImageBatch:
        boxes = np.array([square.box for square in squares])
        if self.find_windows is None:
            pixels = np.stack([square.pixels for square in squares])
        else:
            pictures = [Image.fromarray(square.pixels) for square in squares]
            windows = self.find_windows(pictures)
            pixels = cut_windows(pictures, windows, self.size)
            sides = boxes[:, 2:] - boxes[:, :2]
            corners = boxes[:, :2] + sides * windows[:, :2]
            boxes = np.hstack([corners, corners + sides * windows[:, 2:]])
        names = [square.name for square in squares]
        return ImageBatch(torch.from_numpy(pixels), names, torch.from_numpy(boxes).float())

    def _read(self, source: ImageSource, name: str) -> _Square:
        image = read_image(source, name=name, min_size=DETAIL * self.size if self.resize == "pad" else None)
        full_size = image.size if isinstance(source, Image.Image) else image.info[FULL_SIZE]
        return self._fit(image, name if isinstance(source, Path) else None, full_size)

    def _fit(self, image: Image.Image, name: str | None, full_size: tuple[int, int]) -> _Square:
        fit = fit_image if self.find_windows is None else detailed_square
        return _Square(fit(image, self.size, self.resize), name, square_box(*full_size, self.resize))

    def _take(self) -> _Square | None:
        item = self.waiting.popleft()
        if isinstance(item, _Square):
            return item
        name, decoding = item
        try:
            return decoding.result()
        except (CapsIEError, OSError) as error:
            if self.on_error is None:
                raise
            if isinstance(error, OSError):
                self.on_error(name, CapsIEError(f"{name} cannot be opened: {error.strerror}."))
            else:
                self.on_error(name, error)
            return None
