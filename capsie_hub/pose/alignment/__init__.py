"""Aligning a rendered pose with a photograph, by its tokens, its outline and its depth."""
