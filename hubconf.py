"""Entry points for torch.hub. Imports wait until the call, so that torch.hub can first report what is missing."""

import typing

dependencies = ["torch", "timm", "safetensors"]


def _load(name: str, pretrained: bool, device: str) -> typing.Any:
    from capsie_hub import CapsIE
    from capsie_hub.store.checkpoint import stored_config
    from capsie_hub.store.registry import find_model

    if pretrained:
        return CapsIE.from_pretrained(name, device=device)
    return CapsIE(stored_config(find_model(name))).to(device).eval()


def capsie16(pretrained: bool = True, *, device: str = "cpu") -> typing.Any:
    """ResNet-18 with 16 capsules, in eval mode. With pretrained=False the weights are random."""
    return _load("capsie-16", pretrained, device)


def capsie32(pretrained: bool = True, *, device: str = "cpu") -> typing.Any:
    """ResNet-18 with 32 capsules, in eval mode. With pretrained=False the weights are random."""
    return _load("capsie-32", pretrained, device)


def capsie64(pretrained: bool = True, *, device: str = "cpu") -> typing.Any:
    """ResNet-18 with 64 capsules, in eval mode. With pretrained=False the weights are random."""
    return _load("capsie-64", pretrained, device)
