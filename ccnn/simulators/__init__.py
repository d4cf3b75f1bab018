"""Particle and grid methods for the conditional law."""
