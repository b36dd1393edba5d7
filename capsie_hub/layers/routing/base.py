"""What every routing layer takes and gives."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from capsie_hub.errors import CapsIEError
from capsie_hub.layers.precision import at_least_float32, no_autocast

TINY = 1e-12  # keeps quotients and their gradients finite when capsules are inactive
ABLATED = 1e-6  # the factor for inputs that are removed, since a router might divide by a pose of zero

Capsules = tuple[Tensor, Tensor]  # activations (N, capsules) and poses (N, capsules, pose values)


class Router(nn.Module, ABC):
    """A fully connected layer of capsules. In shapes, N counts images, I inputs, J outputs and D pose values."""

    def __init__(self, inputs: int, outputs: int, pose_values: int, **counts: int) -> None:
        super().__init__()
        for name, count in {"inputs": inputs, "outputs": outputs, "pose_values": pose_values, **counts}.items():
            if count < 1:
                raise CapsIEError(f"{name} is {count}; it must be at least 1.")
        self.inputs = inputs
        self.outputs = outputs
        self.pose_values = pose_values

    def forward(self, activations: Tensor, poses: Tensor) -> Capsules:
        """(N, inputs) and (N, inputs, pose_values) to the same for the outputs, in at least fp32. Rows sum to 1."""
        if poses.shape[1:] != (self.inputs, self.pose_values) or activations.shape != poses.shape[:2]:
            raise CapsIEError(
                f"Got activations {tuple(activations.shape)} and poses {tuple(poses.shape)}. Pass the shapes "
                f"(N, {self.inputs}) and (N, {self.inputs}, {self.pose_values}), with each pose matrix flattened."
            )
        with no_autocast(poses.device):
            return self.route(at_least_float32(activations).clamp_min(TINY), at_least_float32(poses))

    @abstractmethod
    def route(self, activations: Tensor, poses: Tensor) -> Capsules:
        """The algorithm. Activations are above 0, and weights that are stored in less than fp32 need raising to it."""

    def vote_shares(self, activations: Tensor, poses: Tensor) -> Tensor:
        """(N, J, I): the weight that `route` gives each input's vote for each output, at any scale.

        A router need not have this. Its `routed_weights` are then estimated from `route` alone.
        """
        raise NotImplementedError

    def routed_weights(self, activations: Tensor, poses: Tensor, places: int) -> Tensor:
        """(N, places, J): the weight that each of `places` equal runs of inputs routes to each output. Sums to 1."""
        activations, poses = at_least_float32(activations).clamp_min(TINY), at_least_float32(poses)
        weights = poses.new_empty(len(poses), places, self.outputs)
        # A subclass that changes `route` alone has inherited the shares of another algorithm.
        latest = next(vars(kind) for kind in type(self).__mro__ if {"route", "vote_shares"} & vars(kind).keys())
        with no_autocast(poses.device):
            for index in range(len(poses)):  # a batch's votes can be gigabytes
                image = (activations[index, None], poses[index, None])
                if "vote_shares" in latest:
                    weights[index] = self.vote_shares(*image)[0].T.unflatten(0, (places, -1)).sum(1)
                else:
                    weights[index] = self._weights_by_ablation(*image, places)
        return weights / weights.sum((1, 2), keepdim=True).clamp_min(TINY)

    def _weights_by_ablation(self, activations: Tensor, poses: Tensor, places: int) -> Tensor:
        """(places, J) for one image: the activation that each output loses without each place.

        This is exact where an output's activation is the sum of its shares and each input routes on its own.
        """
        presence = (activations / activations.sum()).view(places, -1).sum(1, keepdim=True)
        kept = torch.ones(places, places).fill_diagonal_(ABLATED).repeat_interleave(self.inputs // places, 1).to(poses)
        without = torch.cat([self(activations * row, poses * row.unsqueeze(1))[0] for row in kept])
        lost = (self(activations, poses)[0] - (1 - presence) * without).clamp_min(TINY)
        return presence * lost / lost.sum(1, keepdim=True)

    def penalty(self) -> Tensor | None:
        """A term for the training loss. It depends on the weights alone, so `forward` has nothing to remember."""
        return None

    def extra_repr(self) -> str:
        return f"inputs={self.inputs}, outputs={self.outputs}, pose_values={self.pose_values}"


def routing_penalty(network: nn.Module) -> Tensor | None:
    """The sum of what a network's routers add to the training loss, or None if they add nothing."""
    penalties = (layer.penalty() for layer in network.modules() if isinstance(layer, Router))
    present = [penalty for penalty in penalties if penalty is not None]
    return torch.stack(present).sum() if present else None
