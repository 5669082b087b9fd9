"""Starts the ranks on this machine, and supervises them."""
