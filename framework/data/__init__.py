"""Data sources, datasets and batching. `source.open_source` is the way in."""
