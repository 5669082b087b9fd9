"""Reads and writes Hugging Face checkpoints, a tensor at a time."""
