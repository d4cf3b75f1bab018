"""Resumable experiments that reproduce both papers, and their shipped tables."""
