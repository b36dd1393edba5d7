"""The stacked capsule autoencoder of Kosiorek, Sabour, Teh and Hinton (NeurIPS 2019), trained without labels.

Part capsules explain an image as a few learned templates, each under an affine pose. Object capsules then explain
those poses: an object has one pose, and knows where its parts lie relative to it. The presences of the objects
sort the digits into classes. A pose is a 2 x 3 matrix that maps into the image, which spans -1 to 1.
"""

import gzip
import zlib
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from matplotlib.figure import Figure
from scipy.cluster.vq import kmeans, vq
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from tqdm import trange

CENTRES = (torch.arange(28) + 0.5) / 14 - 1
PIXELS = F.pad(torch.cartesian_prod(CENTRES, CENTRES).flip(1), (0, 1), value=1.0)  # (784, 3): x, y, 1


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


def load_digits(folder: Path | None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the training images, the unseen images, both (n, 1, 28, 28), and the labels of the unseen ones."""
    if folder is None:
        from torchvision.datasets import MNIST

        try:
            folder = Path(MNIST("data", download=True).raw_folder)
        except (OSError, RuntimeError) as error:
            raise SystemExit(f"{error}\nMNIST could not be downloaded. Name a folder of it with --mnist.") from error
    images = read_idx(folder, "t10k-images", (28, 28))[:, None] / 255
    labels = read_idx(folder, "t10k-labels", ())
    if len(labels) != len(images):
        raise SystemExit(f"{folder} has {len(labels)} test labels for {len(images)} images. Download them again.")
    if any(folder.glob("train-images*")):
        return read_idx(folder, "train-images", (28, 28))[:, None] / 255, images, labels
    print("There is no training file, so every fifth test digit is held out and the rest are trained on.")
    unseen = torch.arange(len(images)) % 5 == 0
    return images[~unseen], images[unseen], labels[unseen]


def affine(parameters: Tensor) -> Tensor:
    """Turns an angle, two log scales, a shear and a position, (..., 6), into poses, (..., 2, 3)."""
    angle, log_width, log_height, shear, x, y = parameters.unbind(-1)
    cos, sin, width, height = angle.cos(), angle.sin(), log_width.exp(), log_height.exp()
    entries = [cos * width, (cos * shear - sin) * height, x, sin * width, (sin * shear + cos) * height, y]
    return torch.stack(entries, -1).unflatten(-1, (2, 3))


def square(poses: Tensor) -> Tensor:
    """Appends the row (0, 0, 1), so that poses compose by multiplication."""
    return torch.cat([poses, torch.tensor([0.0, 0.0, 1.0]).expand(*poses.shape[:-2], 1, 3)], -2)


def distort(images: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a random affine view of each image, and the map from the view back to the image."""
    image_from_view = affine((torch.rand(len(images), 6) * 2 - 1) * torch.tensor([0.25, 0.2, 0.12, 0.3, 0.1, 0.1]))
    grid = F.affine_grid(image_from_view, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False), image_from_view


def noisy(logits: Tensor) -> Tensor:
    """Only a presence near 0 or 1 survives this noise, so a presence cannot encode brightness."""
    return logits + torch.rand_like(logits) * 4 - 2


class PartCapsules(nn.Module):
    def __init__(self, parts: int = 16) -> None:
        super().__init__()
        convolutions = [nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), nn.Flatten()]
        self.encoder = nn.Sequential(*convolutions, nn.Linear(32 * 7 * 7, 192), nn.LayerNorm(192), nn.ReLU())
        self.head = nn.Linear(192, parts * 7)
        self.head.weight.data *= 0.1
        # The parts start as blobs in different places, so that they learn different strokes.
        self.home = nn.Parameter(F.pad((torch.rand(parts, 2) * 2 - 1) * torch.tensor([0.3, 0.5]), (4, 0)))
        radii = torch.linspace(-1, 1, 11).square()
        self.templates = nn.Parameter(0.5 * torch.randn(parts, 1, 11, 11) - 3 * (radii + radii[:, None]))  # logits

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the parts' poses, (batch, parts, 2, 3), and the logits of their presences, (batch, parts)."""
        outputs = self.head(self.encoder(images)).unflatten(1, (-1, 7))
        # The bounds keep a template from growing into a whole digit. At a log scale of -0.93 it covers 11 pixels.
        bounded = (outputs[..., :6] / 2 + self.home).tanh() * torch.tensor([1.5, 0.6, 0.6, 0.6, 0.9, 0.9])
        return affine(bounded - torch.tensor([0, 0.93, 0.93, 0, 0, 0])), 3 * outputs[..., 6]

    def paint(self, poses: Tensor, presences: Tensor, pixels: Tensor = PIXELS) -> Tensor:
        """Returns the ink that each part puts on each pixel, (parts, batch, pixels)."""
        grid = torch.einsum("bmij,pj->mbpi", square(poses).inverse()[..., :2, :], pixels).contiguous()
        return F.grid_sample(self.templates.sigmoid(), grid, align_corners=False)[:, 0] * presences.T[..., None]

    def reconstruct(self, poses: Tensor, presences: Tensor, pixels: Tensor = PIXELS) -> Tensor:
        """A pixel stays blank only if every part leaves it blank."""
        return 1 - (1 - 0.99 * self.paint(poses, presences, pixels)).log().sum(0).exp()

    def loss(self, images: Tensor, progress: float) -> Tensor:
        views, image_from_view = distort(images.repeat(2, 1, 1, 1))
        poses, logits = self(views)
        sample = torch.randperm(784)[:160]  # painting costs most, and a fifth of the pixels gives a good gradient
        drawn = self.reconstruct(poses, noisy(logits).sigmoid(), PIXELS[sample])
        error = 784 * F.mse_loss(drawn, views.flatten(1)[:, sample])
        # Two views of a digit must have the same few parts, in poses that move with the view.
        poses_a, poses_b = (image_from_view[:, None] @ square(poses)).chunk(2)
        present_a, present_b = logits.sigmoid().chunk(2)
        drift = (poses_a - poses_b).square().sum((2, 3)) * (present_a * present_b).detach()
        penalty = 30 * drift + 2 * (present_a - present_b).square() + 0.15 * (present_a + present_b)
        return error + min(1.0, 4 * progress) * penalty.sum(1).mean()  # eased in, or parts vanish before they learn


class Attention(nn.Module):
    """A block of a set transformer (Lee et al., 2019). It heeds a part in proportion to the part's presence."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])

    def forward(self, queries: Tensor, parts: Tensor, presences: Tensor) -> Tensor:
        keys, values = self.key_value(parts).chunk(2, -1)
        scores = self.query(queries) @ keys.mT / keys.shape[-1] ** 0.5 + (presences[:, None] + 1e-4).log()
        queries = self.norms[0](queries + scores.softmax(-1) @ values)
        return self.norms[1](queries + self.mlp(queries))


class ObjectCapsules(nn.Module):
    def __init__(self, poses: Tensor, presences: Tensor, objects: int = 24, classes: int = 10, width: int = 32) -> None:
        """Every object starts near the mean arrangement of the given parts."""
        super().__init__()
        parts = presences.shape[1]
        self.classes = classes
        self.embedding = nn.Parameter(0.5 * torch.randn(parts, width, 7))  # a matrix for each part gives its identity
        self.seeds = nn.Parameter(torch.randn(objects, width))
        self.among_parts = Attention(width)
        self.pool = Attention(width)
        self.heads = nn.Parameter(0.01 * torch.randn(objects, width, 7))
        mean = torch.einsum("bmij,bm->mij", poses, F.normalize(presences, p=1, dim=0))
        self.object_from_part = nn.Parameter(mean + 0.02 * torch.randn(objects, parts, 2, 3))
        self.has_part = nn.Parameter(torch.zeros(objects, parts))
        self.log_spread = nn.Parameter(torch.full((parts, 6), -2.0))

    def forward(self, poses: Tensor, presences: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the objects' poses, (batch, objects, 2, 3), and the logits of their presences, (batch, objects)."""
        parts = torch.einsum("bmi,mwi->bmw", torch.cat([poses.flatten(2), presences[..., None]], 2), self.embedding)
        parts = self.among_parts(parts, parts, presences)
        outputs = torch.einsum("bkw,kwi->bki", self.pool(self.seeds, parts, presences), self.heads)
        return affine(outputs[..., :6] / 2), outputs[..., 6] - 2

    def loss(self, poses: Tensor, presences: Tensor, progress: float) -> Tensor:
        image_from_object, logits = self(poses, presences)
        votes = torch.einsum("bkij,kmjl->bkmil", image_from_object, square(self.object_from_part))
        # An object explains which parts are present, and the pose of each by a Gaussian around its vote.
        spread = self.log_spread.exp() + 0.1
        placed = -(((votes - poses[:, None]).flatten(3) / spread).square() / 2 + spread.log()).sum(3)
        present, has_part = presences[:, None], 3 * self.has_part
        evidence = (present * (placed + F.logsigmoid(has_part)) + (1 - present) * F.logsigmoid(-has_part)).sum(2)
        # The image is a mixture over the objects. Annealing lets them find their poses before they compete.
        weights = F.logsigmoid(noisy(logits)).log_softmax(1)
        log_likelihood = (weights + min(1.0, 0.02 + 2 * progress) * evidence).logsumexp(1).mean()
        # Sparsity: an image uses one class's share of the objects, and an object one class's images.
        within = (logits.sigmoid().sum(1) - len(self.seeds) / self.classes).square().mean()
        between = (logits.sigmoid().mean(0) * self.classes - 1).square().mean()
        return 0.2 * within + between - log_likelihood


def fit(model: nn.Module, loss: Callable[[float], Tensor], steps: int, rate: float) -> None:
    """Minimises `loss`, which is given the share of the steps that are done."""
    groups = [{"params": [p], "lr": 10 * rate if name == "templates" else rate} for name, p in model.named_parameters()]
    optimizer = torch.optim.Adam(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min(10 * (i + 1) / steps, 1 - i / steps))
    for step in trange(steps, desc=type(model).__name__, disable=None):
        optimizer.zero_grad()
        loss(step / steps).backward()
        optimizer.step()
        schedule.step()


def clustering_accuracy(features: Tensor, labels: Tensor) -> float:
    """Runs k-means from 20 starts, and gives each cluster a class of its own so that most labels agree."""
    classes = int(labels.max()) + 1
    centres, _ = kmeans(features.numpy(), classes, iter=20, seed=0)
    counts = np.zeros((classes, classes))
    np.add.at(counts, (vq(features.numpy(), centres)[0], labels.numpy()), 1)
    return counts[linear_sum_assignment(counts, maximize=True)].sum() / len(labels)


def draw(parts: PartCapsules, images: Tensor, poses: Tensor, presences: Tensor) -> Figure:
    colours = torch.rand(len(parts.templates), 3, generator=torch.Generator().manual_seed(0)) ** 2
    colours = colours / colours.amax(1, keepdim=True)
    rows = {
        "Templates": F.pad(parts.templates.sigmoid()[:, 0], (1, 1, 1, 1))[..., None] * colours[:, None, None],
        "Unseen digits": images[:, 0],
        "Reconstructions": parts.reconstruct(poses, presences).view(-1, 28, 28),
        "Their parts": torch.einsum("mbp,mc->bpc", parts.paint(poses, presences), colours).reshape(-1, 28, 28, 3),
    }
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (title, tiles) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        axes.imshow(torch.cat(list(tiles), 1).clamp(0, 1).numpy(), cmap="gray")
        axes.set(title=title, xticks=[], yticks=[])
    return figure


def main(mnist: Path | None = None, steps: int = 4000, seed: int = 0, out: Path = Path("runs/examples")) -> None:
    """Trains a stacked capsule autoencoder without labels, and clusters unseen digits by their object presences.

    Args:
        mnist: The folder of MNIST's files. Without it, torchvision downloads them into ./data.
        steps: The training steps of the part capsules. The object capsules then take a quarter as many.
        seed: Seeds the weights and the batches.
        out: The folder that gets the picture.
    """
    if steps < 4:
        raise SystemExit("--steps must be at least 4.")
    seen, unseen, labels = load_digits(mnist)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"--out must name a folder that can be made ({error}).") from error
    torch.manual_seed(seed)
    parts = PartCapsules()
    fit(parts, lambda progress: parts.loss(seen[torch.randint(len(seen), (32,))], progress), steps, rate=4e-3)
    parts.requires_grad_(False)

    def sample_parts(count: int) -> tuple[Tensor, Tensor]:
        poses, logits = parts(distort(seen[torch.randint(len(seen), (count,))])[0])
        return poses, noisy(logits).sigmoid()

    poses, logits = parts(unseen)
    presences = logits.sigmoid()
    objects = ObjectCapsules(*sample_parts(1000))
    untrained = objects(poses, presences)[1].sigmoid()
    fit(objects, lambda progress: objects.loss(*sample_parts(64), progress), steps // 4, rate=1e-2)
    found = objects(poses, presences)[1].sigmoid()

    print(f"Accuracy of k-means on {len(unseen)} unseen digits, after training on {len(seen)}:")
    rows = {"object presences": found, "untrained objects": untrained, "part presences": presences, "pixels": unseen}
    for name, features in rows.items():
        print(f"  {name:19}{clustering_accuracy(features.detach().flatten(1), labels):.1%}")
    picture = out / f"stacked_capsule_autoencoder-{datetime.now():%Y%m%d-%H%M%S}.png"
    draw(parts, unseen[:16], poses[:16], presences[:16]).savefig(picture)
    print(f"Drew {picture}")


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # absent parts give tiny gradients, which are slow on a CPU
    tyro.cli(main)
