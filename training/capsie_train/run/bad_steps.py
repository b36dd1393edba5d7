"""Steps that were not finite: finding, undoing and counting them, alike on all ranks and all on the device."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn

from capsie_train.distributed import World

# A run ends at this many bad steps in a row, or when they make up this share of its recent steps.
IN_A_ROW = 5
SHARE = 0.1
RECENT_STEPS = 100


class BadSteps:
    def __init__(self, module: nn.Module, world: World) -> None:
        self.world = world
        self.total = torch.zeros((), dtype=torch.int64, device=world.device)
        self.in_a_row = torch.zeros_like(self.total)
        self.recent_share = torch.zeros((), device=world.device)
        self.parameters = list(module.parameters())
        # By name, since a forward pass may replace a buffer. One copy for each dtype saves hundreds of kernels.
        self.places: dict[torch.dtype, list[tuple[nn.Module, str]]] = defaultdict(list)
        stored = module.state_dict()
        for prefix, owner in module.named_modules():
            for name, buffer in owner.named_buffers(prefix, recurse=False):
                if name in stored:
                    self.places[buffer.dtype].append((owner, name.rpartition(".")[2]))

    @torch.no_grad()
    def copy_buffers(self) -> list[Tensor]:
        """What a forward pass changes, such as batch norm statistics and a memory of embeddings."""
        return [torch.cat([buffer.reshape(-1) for buffer in buffers]) for buffers in self._buffers()]

    @torch.no_grad()
    def undo_if_bad(self, loss: Tensor, before: list[Tensor], loss_scale: Tensor) -> Tensor:
        """Whether the optimiser must skip this step. If so, the buffers are put back. Every rank must ask."""
        after = self.copy_buffers()
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        forward = torch.stack([values.isfinite().all() for values in (loss, *after)]).all()
        failures = torch.stack([forward, nn.utils.get_total_norm(gradients).isfinite()]).logical_not().float()
        if self.world.size > 1:
            dist.all_reduce(failures)
        in_forward, in_backward = failures > 0
        skips = in_forward | in_backward
        for buffers, old, new in zip(self._buffers(), before, after, strict=True):
            parts = old.where(skips, new).split([buffer.numel() for buffer in buffers])
            torch._foreach_copy_(buffers, [part.view_as(buffer) for part, buffer in zip(parts, buffers, strict=True)])
        is_bad = in_forward | (in_backward & (loss_scale <= 1))  # overflow is how fp16's loss scale finds its size
        self.total += is_bad
        self.in_a_row = (self.in_a_row + 1) * is_bad
        self.recent_share.lerp_(is_bad.float(), 1 / RECENT_STEPS)
        return skips

    def are_repeated(self, steps: int) -> bool:
        """In a run of that length. This waits for the device."""
        return bool(self.in_a_row >= min(IN_A_ROW, steps) or self.recent_share >= SHARE)

    def _buffers(self) -> list[list[Tensor]]:
        return [[getattr(owner, name) for owner, name in places] for places in self.places.values()]
