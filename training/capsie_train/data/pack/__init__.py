"""Packs: a data set as a few large files with random access."""
