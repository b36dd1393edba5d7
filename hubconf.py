"""Entry points for torch.hub, which give the newest weights unless a `tag` such as "v1" pins one set for good.

Imports wait until the call, so that torch.hub can first report what is missing.
"""

import json
import pathlib
import typing

dependencies = ["torch", "timm", "safetensors"]


def _load(name: str, tag: str | None, pretrained: bool, device: str) -> typing.Any:
    import capsie_hub

    package = pathlib.Path(__file__).parent / "capsie_hub"
    tags = [path.suffixes[0][1:] for path in (package / "weights").glob(f"{name}.v*.json")]
    tags.sort(key=lambda tag: int(tag.removeprefix("v")))
    if tag not in (None, *tags):
        raise ValueError(f"{name} has no tag {tag!r}. Choose from {tags}, or leave it out for the newest.")
    name = f"{name}.{tag or tags[-1]}"
    # Python keeps the first capsie_hub that it imported, whether installed or from another commit, with its weights.
    imported = pathlib.Path(capsie_hub.__file__).parent
    config = _config(package, name)
    if _config(imported, name) != config:
        raise RuntimeError(
            f"Another copy of capsie_hub is already imported, from {imported}, and its {name} is missing or has "
            "other weights. Call torch.hub.load in a new process, before anything imports capsie_hub."
        )
    if pretrained:
        return capsie_hub.CapsIE.from_pretrained(name, device=device)
    return capsie_hub.CapsIE(capsie_hub.ModelConfig.from_dict(config["model"])).to(device).eval()


def _config(package: pathlib.Path, name: str) -> typing.Any:
    """A zoo model's settings and the checksums of its weights."""
    path = package / "weights" / f"{name}.json"
    return json.loads(path.read_bytes()) if path.exists() else None


def capsie16(pretrained: bool = True, *, tag: str | None = None, device: str = "cpu") -> typing.Any:
    """The bundled model with 16 capsules, in eval mode. With pretrained=False the weights are random."""
    return _load("capsie-16", tag, pretrained, device)


def capsie32(pretrained: bool = True, *, tag: str | None = None, device: str = "cpu") -> typing.Any:
    """The bundled model with 32 capsules, in eval mode. With pretrained=False the weights are random."""
    return _load("capsie-32", tag, pretrained, device)


def capsie64(pretrained: bool = True, *, tag: str | None = None, device: str = "cpu") -> typing.Any:
    """The bundled model with 64 capsules, in eval mode. With pretrained=False the weights are random."""
    return _load("capsie-64", tag, pretrained, device)


def capsie_dino(pretrained: bool = True, *, tag: str | None = None, device: str = "cpu") -> typing.Any:
    """Geometric capsules on DINOv2-S, which is downloaded once (88 MB). With pretrained=False all is random."""
    return _load("capsie-dino", tag, pretrained, device)


def capsie_dino_224(pretrained: bool = True, *, tag: str | None = None, device: str = "cpu") -> typing.Any:
    """As capsie_dino, at 224 px and with a pair stage: slower, and more exact. With pretrained=False all is random."""
    return _load("capsie-dino-224", tag, pretrained, device)


def capsie_dino_paper(pretrained: bool = True, *, tag: str | None = None, device: str = "cpu") -> typing.Any:
    """The paper's projector and hypernetwork on DINOv2-S, in the object frame. With pretrained=False all is random."""
    return _load("capsie-dino-paper", tag, pretrained, device)
