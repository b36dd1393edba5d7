"""The sets of views that an evaluation scores."""
