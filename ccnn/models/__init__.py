"""Ready-made problems."""

from .benchmarks import (
    double_well,
    multiplicative,
    ou_2d,
    ou_10d,
    ou_gaussian,
    ou_mixture,
    ou_uniform,
)
from .credit import credit_portfolio, default_intensities
from .interacting import burgers, cucker_smale, kuramoto
from .linear import law_dependent_noise, shimizu_yamada
from .neurons import fitzhugh_nagumo

__all__ = [
    "burgers",
    "credit_portfolio",
    "cucker_smale",
    "default_intensities",
    "double_well",
    "fitzhugh_nagumo",
    "kuramoto",
    "law_dependent_noise",
    "multiplicative",
    "ou_2d",
    "ou_10d",
    "ou_gaussian",
    "ou_mixture",
    "ou_uniform",
    "shimizu_yamada",
]
