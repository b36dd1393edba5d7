"""Several recipes, trained on the same budget and scored alike."""
