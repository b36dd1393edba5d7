"""Frozen features of every view of a set: extracted, and cached on disk."""
