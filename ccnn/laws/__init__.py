"""Batches of probability measures, behind the `Law` interface."""
