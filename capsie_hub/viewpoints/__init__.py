"""Where pictures were taken from: the files that record it, and the angles that describe it."""
