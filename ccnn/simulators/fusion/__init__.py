"""Tracing the steps of a simulation, and running them as one generated kernel."""
