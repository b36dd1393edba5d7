"""For maintainers: from a finished run to the bundled weights and their cards."""
