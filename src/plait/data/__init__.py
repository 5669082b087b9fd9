"""Reads data sets: finds their files, parses their rows, and decodes their media."""
