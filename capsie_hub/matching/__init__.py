"""What the model's calls do with an `Architecture`. Nothing here imports `CapsIE`."""
