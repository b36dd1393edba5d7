"""The transforming autoencoder of Hinton, Krizhevsky and Wang (ICANN 2011), which redraws an image after a motion.

Each capsule looks at the image and outputs a pose and a presence. The motion is applied to the pose by plain matrix
multiplication, and the capsule draws its share of the result from the moved pose alone. Nobody tells a capsule where
anything is: its outputs become coordinates because only coordinates move correctly. A motion is a 3 x 3 matrix,
in pixels from the centre of the image.
"""

import gzip
import zlib
from datetime import datetime
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

Motion = Literal["shift", "affine"]
POSE_UNIT = 2.0  # pixels; it keeps the layers' inputs and outputs near 1


def read_idx(folder: Path, name: str, shape: tuple[int, ...]) -> Tensor:
    """Reads one of MNIST's files, gzipped or not, whose items have the given shape."""
    path = next((path for path in sorted(folder.glob(f"{name}?idx?-ubyte*")) if path.is_file()), None)
    if path is None:
        raise SystemExit(f"{folder} has no {name}-idx{len(shape) + 1}-ubyte[.gz]. Name the folder of MNIST's files.")
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        _, count, *sides = np.frombuffer(data, ">u4", 2 + len(shape))
        items = np.frombuffer(data, np.uint8, offset=8 + 4 * len(shape)).reshape(count, *sides)
        return torch.tensor(items.reshape(count, *shape))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise SystemExit(f"{path} is not a whole MNIST file ({error}). Download it again.") from error


def load_digits(folder: Path | None) -> tuple[Tensor, Tensor]:
    """Returns the training images and the unseen images, both (n, 1, 28, 28)."""
    if folder is None:
        from torchvision.datasets import MNIST

        try:
            folder = Path(MNIST("data", download=True).raw_folder)
        except (OSError, RuntimeError) as error:
            raise SystemExit(f"{error}\nMNIST could not be downloaded. Name a folder of it with --mnist.") from error
    images = read_idx(folder, "t10k-images", (28, 28))[:, None] / 255
    if any(folder.glob("train-images*")):
        return read_idx(folder, "train-images", (28, 28))[:, None] / 255, images
    print("There is no training file, so every fifth test digit is held out and the rest are trained on.")
    unseen = torch.arange(len(images)) % 5 == 0
    return images[~unseen], images[unseen]


def random_motions(count: int, motion: Motion) -> Tensor:
    """Shifts by up to 2 pixels each way. An affine map also adds up to 0.2 to each entry of the linear part."""
    linear = 0.2 if motion == "affine" else 0.0
    limits = torch.tensor([[linear, linear, 2.0], [linear, linear, 2.0], [0.0, 0.0, 0.0]])
    return torch.eye(3) + (torch.rand(count, 3, 3) * 2 - 1) * limits


def move(images: Tensor, motions: Tensor) -> Tensor:
    source_from_moved = motions.inverse()[:, :2] / torch.tensor([1, 1, 14])  # the grid spans -1 to 1
    grid = F.affine_grid(source_from_moved, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


def random_pairs(images: Tensor, motion: Motion) -> tuple[Tensor, Tensor, Tensor]:
    """Returns an input, a target, and the motion between them. The input moves too, so that capsules must find it."""
    first, second = random_motions(len(images), motion), random_motions(len(images), motion)
    return move(images, first), move(images, second), second @ first.inverse()


class CapsuleLinear(nn.Module):
    """A separate linear layer for each capsule, so that capsules cannot talk to each other."""

    def __init__(self, capsules: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(capsules, inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(0.5 * torch.randn(capsules, outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.einsum("bci,cio->bco", inputs, self.weight) + self.bias


class TransformingAutoencoder(nn.Module):
    def __init__(self, motion: Motion, capsules: int = 12, recognition: int = 32, generation: int = 48) -> None:
        super().__init__()
        self.motion = motion
        self.columns = 3 if motion == "affine" else 1  # a pose is two axes and a position, or a position alone
        self.recognition = nn.Sequential(nn.Linear(784, capsules * recognition), nn.Unflatten(1, (capsules, -1)))
        self.outputs = CapsuleLinear(capsules, recognition, 2 * self.columns + 1)
        self.generation = CapsuleLinear(capsules, 2 * self.columns, generation)
        self.pixels = nn.Linear(capsules * generation, 784)  # sums what the capsules draw
        nn.init.constant_(self.pixels.bias, -2.0)  # most of an image is blank

    def recognise(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Returns poses, (batch, capsules, 2, columns), whose last column is x and y, and presences."""
        outputs = self.outputs(F.silu(self.recognition(images.flatten(1))))
        return POSE_UNIT * outputs[..., 1:].unflatten(2, (2, -1)), outputs[..., :1].sigmoid()

    def forward(self, images: Tensor, motions: Tensor) -> Tensor:
        poses, presences = self.recognise(images)
        # The shift is added to the position only, since axes are directions.
        moved = torch.einsum("bij,bcjk->bcik", motions[:, :2, :2], poses)
        moved = moved + F.pad(motions[:, None, :2, 2:], (self.columns - 1, 0))
        hidden = F.silu(self.generation(moved.flatten(2) / POSE_UNIT))
        return self.pixels((presences * hidden).flatten(1)).sigmoid().view_as(images)


def train(model: TransformingAutoencoder, images: Tensor, steps: int, batch: int = 64) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    for _ in trange(steps, disable=None):
        inputs, targets, motions = random_pairs(images[torch.randint(len(images), (batch,))], model.motion)
        optimizer.zero_grad()
        F.mse_loss(model(inputs, motions), targets, reduction="sum").backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def errors(model: TransformingAutoencoder, images: Tensor) -> dict[str, float]:
    """The mean squared error of the model, and of two answers that need no model."""
    inputs, targets, motions = random_pairs(images, model.motion)
    answers = {"model": model(inputs, motions), "input": inputs, "mean image": targets.mean(0).expand_as(targets)}
    return {name: F.mse_loss(answer, targets).item() for name, answer in answers.items()}


@torch.no_grad()
def responses(model: TransformingAutoencoder, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Shifts each image. Returns the shifts along x, the changes in each capsule's x, and their correlations."""
    before, after, motions = random_pairs(images, "shift")
    shifts = motions[:, 0, 2]
    changes = (model.recognise(after)[0] - model.recognise(before)[0])[:, :, 0, -1].T  # (capsules, images)
    return shifts, changes, torch.corrcoef(torch.cat([shifts[None], changes]))[0, 1:]


@torch.no_grad()
def draw(model: TransformingAutoencoder, images: Tensor, shifts: Tensor, changes: Tensor) -> Figure:
    inputs, targets, motions = random_pairs(images, model.motion)
    rows = {"Unseen input": inputs, "Output": model(inputs, motions), "Target": targets}
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    axes = figure.subplot_mosaic([[title, "x"] for title in rows], width_ratios=[2.5, 1])
    for title, tiles in rows.items():
        axes[title].imshow(torch.cat(list(tiles[:, 0]), 1).numpy(), cmap="gray", vmin=0, vmax=1)
        axes[title].set(title=title, xticks=[], yticks=[])
    axes["x"].scatter(shifts.numpy(), changes.numpy(), s=2)
    axes["x"].axline((0, 0), slope=1, color="black", linewidth=1)
    axes["x"].set(title="The median capsule", xlabel="True shift in pixels", ylabel="Change in its x output")
    return figure


def main(
    mnist: Path | None = None,
    motion: Motion = "shift",
    steps: int = 4000,
    seed: int = 0,
    out: Path = Path("runs/examples"),
) -> None:
    """Trains a transforming autoencoder, and has it move unseen digits.

    Args:
        mnist: The folder of MNIST's files. Without it, torchvision downloads them into ./data.
        motion: The kind of motion that is requested.
        steps: The number of training steps.
        seed: Seeds the weights, the batches and the motions.
        out: The folder that gets the picture.
    """
    if steps < 1:
        raise SystemExit("--steps must be at least 1.")
    seen, unseen = load_digits(mnist)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"--out must name a folder that can be made ({error}).") from error
    torch.manual_seed(seed)
    model = TransformingAutoencoder(motion)
    train(model, seen, steps)

    print(f"Mean squared error on {len(unseen)} unseen digits, after training on {len(seen)}:")
    for name, squared_error in errors(model, unseen).items():
        print(f"  {name:12}{squared_error:.4f}")
    shifts, changes, correlations = responses(model, unseen)
    median, capsule = correlations.median(0)
    print("Correlation of the change in a capsule's x output with the true shift:")
    print(f"  worst capsule {correlations.min():.2f}, median {median:.2f}, best {correlations.max():.2f}")
    picture = out / f"transforming_autoencoder-{datetime.now():%Y%m%d-%H%M%S}.png"
    draw(model, unseen[:10], shifts, changes[capsule]).savefig(picture)
    print(f"Drew {picture}")


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # blank pixels give tiny gradients, which are slow on a CPU
    tyro.cli(main)
