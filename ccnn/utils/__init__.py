"""Argument conversion, random streams, files, parallelism and kernels."""
