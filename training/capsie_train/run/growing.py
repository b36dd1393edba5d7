"""Starting a geometric head from one that was trained on other pictures or blocks, or with fewer layers."""

import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from capsie_hub import CapsIE, CapsIEError

SHARED_SETTINGS = ("encoder", "projector", "projector_width")


@torch.no_grad()
def grow_head(model: CapsIE, trained: CapsIE) -> None:
    """Copy what the two have in common. New blocks and new layers of the neck start with no effect."""
    ours, theirs = model.config, trained.config
    differing = [name for name in SHARED_SETTINGS if getattr(ours, name) != getattr(theirs, name)]
    if differing or ours.projector != "geometric" or not (ours.blocks and theirs.blocks):
        raise CapsIEError(
            f"grows_from needs two geometric heads on numbered blocks, with the same {', '.join(SHARED_SETTINGS)}. "
            "Pass --grows-from None to start the head at random."
        )
    head, source = model.projector, trained.projector
    width = model.map_shape[0] // len(ours.blocks)

    def by_block(values: Tensor, absent: float = 0) -> Tensor:
        """The last axis begins with the channels of each block."""
        *blocks, rest = values.tensor_split([width * (number + 1) for number in range(len(theirs.blocks))], dim=-1)
        known = dict(zip(theirs.blocks, blocks, strict=True))
        return torch.cat([*(known.get(block, torch.full_like(blocks[0], absent)) for block in ours.blocks), rest], -1)

    weights = {name: tensor for name, tensor in source.state_dict().items() if not name.startswith("neck.")}
    for name in ("reduce.weight", "identity.weight", "input_norm.running_mean"):
        weights[name] = by_block(weights[name])
    weights["input_norm.running_var"] = by_block(weights["input_norm.running_var"], absent=1)
    grids = [list(one.map_shape[1:]) for one in (model, trained)]
    weights["position_embedding"] = resample_abs_pos_embed(source.position_embedding[None], *grids, 0)[0]
    shapes = {name: tensor.shape for name, tensor in head.state_dict().items()}  # some depend on the capsules' number
    head.load_state_dict({name: one for name, one in weights.items() if one.shape == shapes.get(name)}, strict=False)

    for layer, trained_layer in zip(head.neck[:-1], source.neck[:-1], strict=False):
        layer.load_state_dict(trained_layer.state_dict())
    head.neck[-1].load_state_dict(source.neck[-1].state_dict())
    for layer in head.neck[theirs.neck_layers : -1]:
        for parameter in (*layer.attn.proj.parameters(), *layer.mlp.fc2.parameters()):
            nn.init.zeros_(parameter)
