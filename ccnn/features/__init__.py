"""The maps from laws and paths to numbers, besides `signature`."""

from ccnn.utils.imports import attach_lazy_names

__getattr__, __dir__, __all__ = attach_lazy_names(__name__, __file__)
