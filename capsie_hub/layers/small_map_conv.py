"""Models that version 0.1.0 pickled name this class, which had the weights and the result of a plain convolution."""

from torch.nn import Conv2d as SmallMapConv2d

__all__ = ["SmallMapConv2d"]
