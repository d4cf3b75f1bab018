"""Large populations under a shared shock: conditional laws of McKean-Vlasov equations.

Write a `MeanFieldSDE`, make it a `Problem`, `fit` a network, and call it on `Scenarios`. `solve`
and `simulate` give the law without a network, `wasserstein` compares laws, and `explore` shows any
of these. `Game`, `LQGame` and `solve_game` are for mean-field games. The rest is in `models`,
`plots`, `metrics`, `features`, `networks` and `games`.
"""

from ccnn.utils.imports import attach_lazy_names

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = attach_lazy_names(__name__, __file__)
