"""Pose-aware image embeddings: `CapsIE.from_pretrained("capsie-32").poses(images)`."""

import importlib
import importlib.util
from typing import TYPE_CHECKING

from capsie_hub.errors import CapsIEError
from capsie_hub.store.zoo import list_models

if TYPE_CHECKING:
    from capsie_hub.config import ModelConfig
    from capsie_hub.gallery import Gallery
    from capsie_hub.matching.features import ViewFeatures
    from capsie_hub.model import CapsIE, Encoding
    from capsie_hub.pose.estimator import PoseEstimator as PoseEstimator
    from capsie_hub.pose.settings import SearchSettings as SearchSettings
    from capsie_hub.probe import Probe

__version__ = "0.4.0"
__all__ = ["CapsIE", "CapsIEError", "Encoding", "Gallery", "ModelConfig", "Probe", "ViewFeatures", "list_models"]

# These need torch, which takes seconds to import, so each is imported from its module on first use.
_MODULES = {"CapsIE": "model", "Encoding": "model", "Gallery": "gallery", "ModelConfig": "config", "Probe": "probe"}
_MODULES["ViewFeatures"] = "matching.features"
_MODULES["PoseEstimator"] = "pose.estimator"  # not in __all__, or `import *` would need the mesh extra
_MODULES["SearchSettings"] = "pose.settings"

if not TYPE_CHECKING:  # a type checker would take any misspelt name for valid

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
        if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):  # such as capsie_hub.rotations
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
