"""Pure functions from data to plotly figures, in one style."""

from .curves import bars, lines, paths, training_curves
from .games import gap_curves, policy_and_flow, policy_curves
from .laws import densities, ellipses, heat_map
from .metrics import rate_curves, tail_curves, witness_curves
from .risk import bands, calibration, stress
from .style import COLOURS, colour, figure, line, panels

__all__ = [
    "COLOURS",
    "bands",
    "bars",
    "calibration",
    "colour",
    "densities",
    "ellipses",
    "figure",
    "gap_curves",
    "heat_map",
    "line",
    "lines",
    "panels",
    "paths",
    "policy_and_flow",
    "policy_curves",
    "rate_curves",
    "stress",
    "tail_curves",
    "training_curves",
    "witness_curves",
]
