"""Real training on this machine, timed."""
