"""Turns media into placeholder tokens and pixels, as the model's own processor does."""
