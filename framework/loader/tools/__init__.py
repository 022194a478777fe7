"""Collation, samplers, datasets and a batch check, for our loader and for torch's alike."""
