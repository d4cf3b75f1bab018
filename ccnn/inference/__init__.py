"""What `calibrate` and `infer_common_noise` return."""

from ccnn.utils.imports import attach_lazy_names

__getattr__, __dir__, __all__ = attach_lazy_names(__name__, __file__)
