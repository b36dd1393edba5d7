"""Frozen features of every view of a set: extracted, cached on disk, or taken from the rivals."""
