"""The embeddings of the last few steps, as further negatives that cost no pass of the encoder.

Activations that pass no batch norm have no memory: they escape their old values by all moving together, which
empties capsules.
"""

import torch
from torch import Tensor, nn

NO_SCENE = -1  # of the places that no step has filled yet


class Memory(nn.Module):
    """Buffers hold everything, so a run resumes exactly."""

    def __init__(self, objects: int, views: int, width: int) -> None:
        super().__init__()
        self.embeddings = nn.Buffer(torch.zeros(objects, views, width))
        self.scenes = nn.Buffer(torch.full((objects,), NO_SCENE))
        self.objects = nn.Buffer(torch.zeros(objects, dtype=torch.int64))

    def forward(self, embeddings: Tensor, scenes: Tensor, objects: Tensor) -> tuple[Tensor, Tensor]:
        """Takes in a step's (N, views, D) embeddings, and each object's scene and number.

        Returns the earlier (M, views, D) ones, and (N, M): whether one shows another object in the same scene.
        """
        earlier = self.embeddings, (scenes[:, None] == self.scenes) & (objects[:, None] != self.objects)
        for name, newest in (("embeddings", embeddings.detach()), ("scenes", scenes.long()), ("objects", objects)):
            setattr(self, name, torch.cat([newest, getattr(self, name)[: -len(newest)]]))
        return earlier
