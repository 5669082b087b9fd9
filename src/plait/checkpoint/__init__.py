"""Saving a run's state, and going on from it. docs/checkpoints.md has the format and the guarantees."""
