"""An index of images, searched for the same object, for that object turned, or for its orientation."""

from capsie_hub.gallery.gallery import Gallery, Hits, Orientations
from capsie_hub.gallery.keys import Key

__all__ = ["Gallery", "Hits", "Key", "Orientations"]
