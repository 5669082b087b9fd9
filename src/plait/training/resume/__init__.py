"""Decides whether a run may resume, and from where."""
