"""`capsie list`"""

import json

from capsie_hub.store.zoo import WEIGHTS_FOLDER, ZOO, Weights, list_models

HEADINGS = ("name", "encoder", "capsules", "input", "predictor", "frame", "size", "download")


def list_zoo() -> None:
    """List the zoo's models: what each is, how large, what it downloads on first use, and what it is for."""
    zoo = [weights for name in list_models() for weights in reversed(ZOO.values()) if weights.plain_name == name]
    rows = [HEADINGS, *map(_row, zoo)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    print()
    for weights in zoo:
        print(f"{weights.name.ljust(widths[0])}  {weights.purpose}")
    print("\nA name without its tag means the newest one, which is listed first.")


def _row(weights: Weights) -> tuple[str, ...]:
    config = json.loads((WEIGHTS_FOLDER / f"{weights.name}.json").read_bytes())["model"]
    size = sum((WEIGHTS_FOLDER / file).stat().st_size for file in weights.files)
    download = "none"
    if backbone := weights.backbone:
        size += backbone.size
        download = f"{backbone.size / 1e6:.0f} MB, {backbone.repo_id}"
    return (
        weights.name,
        config["encoder"],
        str(config["capsules"]),
        f"{config['image_size']} px",
        config["predictor"],
        config["frame"],
        f"{size / 1e6:.0f} MB",
        download,
    )
