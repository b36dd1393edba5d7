"""What the fork server imports once, for all the tests' processes."""

import gc
import importlib

MODULES = [
    "torch.distributed.run",
    "matplotlib.figure",
    "scipy.ndimage",
    "capsie_train.render.live",
    "capsie_train.render.cluttered.scene",
    "capsie_train.compare.command",
    "helpers.tiny_runs",
]

gc.set_threshold(50_000)
for module in MODULES:
    importlib.import_module(module)
gc.freeze()  # or a child's first collection would copy all of these pages
