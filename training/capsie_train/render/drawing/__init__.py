"""The rasteriser of training views: square pictures with 2 x 2 samples a pixel, a floor, lights and a shadow."""
