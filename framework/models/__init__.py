"""Builds the model that a config names, loads weights into it, and freezes parts of it."""
