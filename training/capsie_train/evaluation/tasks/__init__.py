"""The evaluation's tasks."""
