"""The files in a run's output folder."""
