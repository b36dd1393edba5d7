"""Saving and loading: the folder format, the Hub, and the weights that ship with the package."""
