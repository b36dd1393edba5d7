"""One reader for each file format. Each turns a file's bytes into a list of `Part`s, in the file's own frame."""
