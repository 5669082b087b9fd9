"""Applies tensor, pipeline and data parallelism to a stock model, from outside it."""
