"""Saving and resuming a run's state. docs/reference/checkpoints.md has the format and the guarantees."""
