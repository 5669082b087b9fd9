"""Kernels and graph rewrites that replace stock operators."""
