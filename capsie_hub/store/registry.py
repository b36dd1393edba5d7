"""Finding a model by zoo name, folder or Hub id."""

import os
import re
from dataclasses import replace
from pathlib import Path

from capsie_hub.errors import CapsIEError
from capsie_hub.store.storage import CONFIG_NAME, Manifest, read_manifest
from capsie_hub.store.zoo import WEIGHTS_FOLDER, ZOO, list_models, resolve_name


def find_model(source: str | Path, revision: str | None = None) -> Manifest:
    """A string is tried as a zoo name, a folder and a Hub id, in that order. A Path is always a folder."""
    names = ", ".join(list_models())
    if not isinstance(source, str | Path):
        raise CapsIEError(f"A model is named by a string or a path, not {source!r}. Try one of {names}.")
    source = resolve_name(source) if isinstance(source, str) else source
    folder = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on an unknown "~name")
    if source in ZOO or folder.is_dir():
        if revision is not None:
            raise CapsIEError(f"revision applies to Hub repositories only, and {source} is local. Leave it out.")
        if source in ZOO:
            config = (WEIGHTS_FOLDER / f"{source}.json").resolve()  # some installers link each file to their cache
            manifest = read_manifest(config.parent, "model", name=config.name)
            return replace(manifest, backbone=ZOO[str(source)].backbone)
        return read_manifest(model_folder(folder), "model")
    if folder.is_file():
        raise CapsIEError(
            f"{source} is a file, and a model is a folder. Pass the folder that holds {CONFIG_NAME}. "
            "`capsie-train export` makes one from a run's state, and `capsie convert` from SIE's or EquiCaps' files."
        )
    if isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        from capsie_hub.store.hub import download_model

        return download_model(source, revision)
    if tags := [name for name, weights in ZOO.items() if str(source).startswith(f"{weights.plain_name}.")]:
        raise CapsIEError(f"This release has no model {str(source)!r}. Use {' or '.join(tags)}, or upgrade capsie.")
    raise CapsIEError(f"There is no model {str(source)!r}. Use {names}, a folder, or a Hub id like 'org/name'.")


def model_folder(folder: Path) -> Path:
    """The folder of a training run stands for the model in it."""
    if (folder / CONFIG_NAME).exists():
        return folder
    if (folder / "model" / CONFIG_NAME).exists():
        return folder / "model"
    if (folder / "state.pt").exists() or (folder / ".capsie-run").exists():
        raise FileNotFoundError(
            f"{folder} is a training run that has not finished, so it holds no model yet. Resume it, or make a model "
            f"from its last saved state with `capsie-train export {folder} FOLDER`."
        )
    return folder
