"""Following a pose through a video. The pixels carry it from frame to frame, and the search checks and restores it."""
