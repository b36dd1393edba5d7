"""An index of images, searched for the same object or for that object turned."""

from capsie_hub.gallery.gallery import Gallery, Hits, Key

__all__ = ["Gallery", "Hits", "Key"]
