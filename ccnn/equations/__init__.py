"""Equations, scenarios and the analysis of coefficients."""
