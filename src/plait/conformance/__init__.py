"""Whether a model family keeps plait's promises, in one process."""
