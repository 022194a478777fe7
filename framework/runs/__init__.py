"""A training run: its folder, its processes, building it and resuming it."""
