"""One reader for each format of stored images."""
