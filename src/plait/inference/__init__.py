"""Loads a trained model, and generates from it."""
