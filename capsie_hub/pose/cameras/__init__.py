"""Cameras and what they record: projections, lenses, calibration files, depth maps and videos."""
