"""Stanford PLY, binary or text."""
