"""For maintainers: from a finished run to the bundled weights, the sample views and the model cards."""
