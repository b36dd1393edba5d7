"""Cameras and what they record: projections, lenses, calibration files and depth maps."""
