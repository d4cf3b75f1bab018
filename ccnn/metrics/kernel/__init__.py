"""Kernels, and their integral probability metric: the maximum mean discrepancy."""
