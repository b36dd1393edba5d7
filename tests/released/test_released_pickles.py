"""Whole models as `torch.save` wrote them in earlier releases, with every weight set to zero to keep them small."""

import tarfile

import pytest
import timm
import torch
from packaging.version import Version

from capsie_hub import CapsIE
from helpers.paths import FIXTURES
from helpers.tiny import random_images

WRITTEN_WITH_TIMM = "1.0.32"


@pytest.mark.skipif(Version(timm.__version__) < Version(WRITTEN_WITH_TIMM), reason="the files name timm's later layers")
@pytest.mark.parametrize("name", ["0.1.0-capsule", "0.1.0-paper", "0.1.0-split", "0.2.0-capsule", "0.2.0-geometric"])
def test_a_pickled_model_works_as_a_new_one_does(name, tmp_path):
    with tarfile.open(FIXTURES / "pickled-models.tar.xz") as archive:
        old = torch.load(archive.extractfile(f"{name}.pt"), weights_only=False)
    torch.manual_seed(0)
    new = CapsIE(old.config).eval()
    old.load_state_dict(new.state_dict(), assign=True)
    images = random_images(2, new.config.image_size)
    torch.testing.assert_close(old.encode(images), new.encode(images))
    torch.testing.assert_close(*(model.predict(model.poses(images), [0, 0.6, 0, 0.8]) for model in (old, new)))
    if hasattr(new.projector, "capsule_maps"):
        torch.testing.assert_close(old.capsule_maps(images), new.capsule_maps(images))
    assert (old.map_shape, old.config.to_dict()) == (new.map_shape, new.config.to_dict())
    if "paper" not in name:  # its encoder is large
        assert CapsIE.from_pretrained(old.save_pretrained(tmp_path)).config == new.config
