"""Pose-aware image embeddings: `CapsIE.from_pretrained("capsie-32").poses(images)`."""

from capsie_hub.config import ModelConfig
from capsie_hub.errors import CapsIEError
from capsie_hub.gallery import Gallery
from capsie_hub.model import CapsIE, Encoding
from capsie_hub.probe import Probe
from capsie_hub.store.zoo import list_models

__all__ = ["CapsIE", "CapsIEError", "Encoding", "Gallery", "ModelConfig", "Probe", "list_models"]
