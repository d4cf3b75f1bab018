"""Recipes, shards, the paper's functionals, and what the diagnostics return."""

from ccnn.utils.imports import attach_lazy_names

__getattr__, __dir__, __all__ = attach_lazy_names(__name__, __file__)
