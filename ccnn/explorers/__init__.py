"""Each component's explorer, and the parts for your own. `ccnn.explore` opens the others."""

from ccnn.utils.imports import attach_lazy_names

__getattr__, __dir__, __all__ = attach_lazy_names(__name__, __file__)
