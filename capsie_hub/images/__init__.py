"""The one image reader, shared by the API, the commands and the datasets."""

from capsie_hub.images.batches import Images, image_batches
from capsie_hub.images.fit import Resize, fit_image
from capsie_hub.images.folders import list_images, natural_key
from capsie_hub.images.read import read_image

__all__ = ["Images", "Resize", "fit_image", "image_batches", "list_images", "natural_key", "read_image"]
