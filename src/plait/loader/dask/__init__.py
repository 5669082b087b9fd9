"""Preprocessing on a Dask cluster."""
