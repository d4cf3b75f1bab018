"""What `solve_game` and `nash_gap` return, the game with n players, and example games."""

from ccnn.utils.imports import attach_lazy_names

__getattr__, __dir__, __all__ = attach_lazy_names(__name__, __file__)
