"""The real executor and messages, with each computation replaced by a wait."""
