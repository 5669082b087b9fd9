"""Runs one rank's program on tensors."""
