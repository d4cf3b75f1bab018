"""Quadrature, adaptive integration and quantile inversion for laws."""
