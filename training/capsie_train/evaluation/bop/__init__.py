"""Scoring poses, and the capsules' proposals alone, on a data set in BOP's layout."""
