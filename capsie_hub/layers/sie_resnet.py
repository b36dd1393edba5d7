"""Models that version 0.1.0 pickled name this class here."""

from capsie_hub.layers.encoders.sie_resnet import _HalvingConv

__all__ = ["_HalvingConv"]
