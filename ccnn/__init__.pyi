# The public names. Each is imported on first use.

# Laws
from .laws.base import Law as Law
from .laws.bounded_mixture import BoundedMixture as BoundedMixture
from .laws.empirical import Empirical as Empirical
from .laws.families import GaussianFamily as GaussianFamily
from .laws.gaussian import Gaussian as Gaussian
from .laws.gaussian import GaussianMixture as GaussianMixture
from .laws.grid import GridLaw as GridLaw
from .laws.planar import PlanarGridLaw as PlanarGridLaw
from .laws.uniform import Uniform as Uniform

# Equations
from .equations.boundaries import Absorbing as Absorbing
from .equations.boundaries import Reflecting as Reflecting
from .equations.factors import CommonFactor as CommonFactor
from .equations.diffusion import Diagonal as Diagonal
from .equations.sde import MeanFieldSDE as MeanFieldSDE
from .equations.problem import Problem as Problem
from .equations.scenarios import Scenarios as Scenarios
from .simulators.simulator import simulate as simulate
from .simulators.solver import solve as solve
from .simulators.stepping.advection import BlowUpError as BlowUpError

# Metrics
from .metrics.relu.barron import barron as barron
from .metrics.divergences import kolmogorov as kolmogorov
from .metrics.relu.deep import flow_ipm as flow_ipm
from .metrics.kernel.mmd import mmd as mmd
from .metrics.two_sample import two_sample_test as two_sample_test
from .metrics.kernel.radial import GaussianKernel as GaussianKernel
from .metrics.kernel.radial import LaplacianKernel as LaplacianKernel
from .metrics.kernel.radial import MaternKernel as MaternKernel
from .metrics.wasserstein import sliced_wasserstein as sliced_wasserstein
from .metrics.wasserstein import wasserstein as wasserstein

# Features and networks
from .training.domain import OutOfRangeError as OutOfRangeError
from .features.signatures import signature as signature
from .cylindrical.network import CylindricalNet as CylindricalNet
from .training.effort import PoorFitError as PoorFitError
from .mdn.fit.from_problem import fit as fit
from .mdn.fit.from_laws import fit_law as fit_law
from .mdn.network import LawNet as LawNet
from .cylindrical.fit import fit_functional as fit_functional
from .loading import load as load

# Interaction, risk, validation and panels
from .data.panels import Windows as Windows
from .data.panels import panel_windows as panel_windows
from .laws.interaction import attraction as attraction
from .laws.interaction import pairwise as pairwise
from .laws.risk import expected_shortfall as expected_shortfall
from .laws.risk import tail_probability as tail_probability
from .laws.risk import value_at_risk as value_at_risk
from .mdn.fit.from_panel import fit_panel as fit_panel
from .networks.rollout import rollout as rollout
from .networks.sensitivity import sensitivities as sensitivities
from .networks.stress_test import reverse_stress_test as reverse_stress_test
from .mdn.validation import validate as validate

# Calibration and inference of the shock
from .inference.calibration import calibrate as calibrate
from .inference.common_noise import infer_common_noise as infer_common_noise

# Games
from .games.game import Game as Game
from .games.finite_player.gap import nash_gap as nash_gap
from .games.lq import LQGame as LQGame
from .games.solver import solve_game as solve_game

# Modules and explorers
from . import explorers as explorers
from . import features as features
from . import games as games
from . import inference as inference
from . import metrics as metrics
from . import models as models
from . import networks as networks
from . import plots as plots
from .explorers.dispatch import explore as explore

__version__: str
