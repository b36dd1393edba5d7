"""An encoder, a projector and a predictor, put together from a config."""

import torch
from torch import Tensor, nn

from capsie_hub.config import MAX_PARAMETERS, ModelConfig
from capsie_hub.errors import CapsIEError
from capsie_hub.layers.encoders.backbones import Features, create_encoder, encoder_features, pooled, trial_features
from capsie_hub.layers.predictors import create_hue_predictor, create_predictor
from capsie_hub.layers.projectors import PROJECTORS


class SkipInitialisation(torch.overrides.TorchFunctionMode):
    """Leaves parameters without random values, in layers that are only measured or are about to be loaded."""

    def __torch_function__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        is_fill = func.__name__.endswith(("uniform_", "normal_", "erfinv_", "mul_", "add_", "clamp_"))  # or part of one
        target = args[0] if args else (kwargs or {}).get("tensor")
        return target if is_fill and isinstance(target, nn.Parameter) else func(*args, **(kwargs or {}))


class Architecture(nn.Module):
    """The layers of a `CapsIE`, without its calls for users' images and files."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        with torch.device("meta"), SkipInitialisation():  # learn the sizes before any memory is taken
            trial = trial_features(config.encoder, config.encoder_size, config.image_size, config.blocks)
            self.map_shape = pooled(trial, config.map_size).maps.shape[1:]
            self.embedding_size = config.embedding_width or trial.embedding.shape[1]
            self._build(trial)
        if (count := sum(parameter.numel() for parameter in self.parameters())) > MAX_PARAMETERS:
            raise CapsIEError(
                f"This config needs {count:,} parameters, over the limit of {MAX_PARAMETERS:,}. "
                "Lower capsules or image_size, or choose a smaller encoder."
            )
        if torch.get_default_device().type != "meta":
            self._build(trial)

    def _build(self, trial: Features) -> None:
        self.encoder = create_encoder(self.config.encoder, self.config.encoder_size)
        if self.config.depth:
            self.encoder.blocks = self.encoder.get_submodule("blocks")[: self.config.depth]  # type: ignore[index]
        self.embedder = None
        if self.config.embedding_width:
            width = _summary(trial).shape[1]
            self.embedder = nn.Sequential(nn.BatchNorm1d(width, affine=False), nn.Linear(width, self.embedding_size))
        self.projector = PROJECTORS[self.config.projector](self.config, self.map_shape, self.embedding_size)
        self.predictor = create_predictor(self.config, self.projector.pose_shape)
        self.hue_predictor = create_hue_predictor(self.config, self.projector.pose_shape)
        # Buffers, so that normalising needs no copy to the device.
        self.pixel_mean = nn.Buffer(255 * torch.tensor(self.config.mean).view(3, 1, 1), persistent=False)
        self.pixel_std = nn.Buffer(255 * torch.tensor(self.config.std).view(3, 1, 1), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def normalize(self, pixels: Tensor) -> Tensor:
        """uint8 (N, S, S, 3) to what `forward` takes: (N, 3, S, S), on the model's device and in its dtype."""
        if not isinstance(pixels, Tensor) or pixels.dtype != torch.uint8 or pixels.shape[3:] != (3,):
            raise CapsIEError("normalize takes a uint8 tensor of shape (N, S, S, 3). For other images, call encode.")
        pixels = pixels.to(self.device, non_blocking=pixels.is_pinned()).permute(0, 3, 1, 2)
        return (pixels - self.pixel_mean).div_(self.pixel_std)

    def features(self, batch: Tensor, *, embed: bool = True) -> Features:
        """The encoder's part of `forward`. Without `embed`, blocks that only the embedding needs are not run."""
        return self.with_learned_embedding(self.encoder_features(batch, embed=embed))

    def encoder_features(self, batch: Tensor, *, embed: bool = True) -> Features:
        """`features` before any learned embedding. These never change while the encoder is frozen."""
        return pooled(encoder_features(self.encoder, batch, self.config.blocks, embed=embed), self.config.map_size)

    def with_learned_embedding(self, features: Features) -> Features:
        if self.embedder is None or not features.embedding.shape[1]:
            return features
        return features._replace(embedding=self.embedder(_summary(features)))

    def head(self, features: Features) -> tuple[Tensor, Tensor]:
        """The projector's part of `forward`: the invariant and the equivariant output. A baseline may lack either."""
        return self.projector(*features)

    def comparable(self, poses: Tensor) -> Tensor:
        """Poses as the predictor's loss compares them."""
        return poses if self.predictor is None else self.predictor.comparable(poses)


def _summary(features: Features) -> Tensor:
    """The encoder's embedding, and the mean of its last map."""
    maps, embedding = features
    return torch.cat([embedding, maps[:, -embedding.shape[1] :].mean((2, 3))], dim=1)
