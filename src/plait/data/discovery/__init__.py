"""Finds the files that hold the rows of a folder, a pattern or a hub data set."""
