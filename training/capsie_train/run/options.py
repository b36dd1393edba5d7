"""The settings of a run that are no part of its recipe."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Suppress

from capsie_train.data.views.view_set import Up


@dataclass(frozen=True)
class Flags:
    """The command line that started a run."""

    typed: frozenset[str]  # the settings that it names, such as model.pose_size
    recipe_name: str | None = None
    names_recipe: bool = False  # otherwise that name is a default


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Where and how a run executes. All but the data may change when it resumes."""

    out: Path = Path("runs/pretrain")
    """The run's folder. The trained model is written to its subfolder model."""
    data: tuple[str, ...] = ("builtin",)
    """Any mix of mesh files or folders, builtin, a folder with views.csv, a pack, 3DIEBench, ETH-80 and BOP data."""
    up: Up = "y"
    """The axis that points up in the mesh files of the data; often z for CAD. Write a negative one as --up=-y."""
    hold_out: bool = True
    """Keep the data's validation objects out of training, and score on them. Without it, every object is trained on."""
    backgrounds: Path | None = None
    """A folder of varied photographs, which the cluttered scene uses as backgrounds and as print on the objects."""
    photographs: tuple[Path, ...] = ()
    """Folders of photographs without poses, which a teacher labels. One of them joins each object's views."""
    init: str | None = None
    """Continue from this model (zoo name, folder or Hub id), whose config replaces the recipe's."""
    device: str = "auto"
    """Such as cpu, cuda or auto."""
    workers: int | None = None
    """Loader processes for each rank. By default none on a CPU, and up to 12 beside a GPU."""
    compile: bool = False
    """Run the encoder through torch.compile."""
    cache_gigabytes: float = 40.0
    """The most disk space for a frozen encoder's features or a teacher's labels. The rest are computed at each use."""
    save_minutes: float = 5.0
    """Minutes between checkpoints."""
    evaluate_every: int | None = None
    """Steps between validation scores, or 0 for none. By default a tenth of the run, and at least 200."""
    evaluate_objects: int = 200
    """The most held-out objects in the final score. Validation during training uses a fifth as many. 0 skips both."""
    tensorboard: bool = False
    """Also write the logs for TensorBoard."""
    flags: Suppress[Flags | None] = None
