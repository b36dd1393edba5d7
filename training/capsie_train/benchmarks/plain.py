"""The equations written the plain way: the baseline of the benchmarks, and the oracle of the tests."""

from torch import Tensor, nn

from capsie_hub.layers.predictors import HypernetworkPredictor, Predictor
from capsie_hub.layers.routing import SelfRouting
from capsie_hub.rotations import canonical


class PlainRouting(nn.Module):
    """Multiplies by broadcasting, which copies the weights for every sample."""

    def __init__(self, layer: SelfRouting) -> None:
        super().__init__()
        self.route_weight = layer.route_weight
        self.route_bias = layer.route_bias
        self.pose_weight = layer.pose_weight

    def forward(self, activations: Tensor, poses: Tensor) -> tuple[Tensor, Tensor]:
        columns = poses.unsqueeze(3)  # (N, I, C, 1)
        couplings = ((self.route_weight @ columns).squeeze(3) + self.route_bias).softmax(2)  # (N, I, J)
        votes = (self.pose_weight.flatten(1, 2) @ columns).view(*couplings.shape, -1)  # (N, I, J, D)
        shares = couplings * activations.unsqueeze(2)
        routed = shares.sum(1)
        return routed / activations.sum(1, keepdim=True), (shares.unsqueeze(3) * votes).sum(1) / routed.unsqueeze(2)


class PlainHypernetwork(Predictor):
    """Builds a matrix for every sample."""

    def __init__(self, predictor: HypernetworkPredictor) -> None:
        super().__init__()
        self.weight = predictor.weight

    def forward(self, poses: Tensor, quaternions: Tensor) -> Tensor:
        matrices = (canonical(quaternions) @ self.weight.flatten(1)).unflatten(1, self.weight.shape[1:])
        return (matrices @ poses.flatten(1).unsqueeze(2)).view_as(poses)
