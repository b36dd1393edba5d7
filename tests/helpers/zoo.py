"""Stand-ins for the zoo's records."""

from dataclasses import replace

from capsie_hub.store.zoo import ZOO
from capsie_release.bundle import write_weights


def add_to_zoo(monkeypatch, folder, models, *, bases=(), dtype="float32"):
    """Bundle the models of one run, given by their tagged names, in a folder that then stands for the package's."""
    like = replace(ZOO["capsie-32.v1"], bases=bases, dtype=dtype)
    for name in models:
        monkeypatch.setitem(ZOO, name, replace(like, name=name))
    monkeypatch.setattr("capsie_hub.store.registry.WEIGHTS_FOLDER", folder)
    write_weights({ZOO[name]: model for name, model in models.items()}, folder)
