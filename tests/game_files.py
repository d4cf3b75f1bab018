"""Small objects that hold every kind and key that a saved equilibrium can have."""

import torch

import ccnn
from ccnn.games.master.features import Frame
from ccnn.games.master.grid import TableFunction
from ccnn.games.master.neural import NetworkFunction
from ccnn.games.master.solution import MasterSolution
from ccnn.games.solvers.grid import PiecewiseLinear
from ccnn.games.solvers.neural import LastLayer, Standardiser
from ccnn.games.solvers.refinement import FlowSolution
from ccnn.games.solvers.trajectory import LawTrajectory


def make_game_objects():
    equilibrium = ccnn.solve_game(ccnn.LQGame(sigma=1, initial=0.0))
    vars(equilibrium)["exploitability"] = 0.0  # the cached value, so that `save` measures none
    one = torch.ones(1)
    flow = LawTrajectory([0.0], one, one)
    functions = [PiecewiseLinear(one, one), LastLayer(None, 0.0, Standardiser(one, one), one)]
    law_functions = [TableFunction(one, one, 2), NetworkFunction(None, one)]
    return [
        equilibrium,
        FlowSolution(flow, True, functions, one, one),
        MasterSolution([0.0], [Frame(one, one, one)], law_functions, one, one, 1.0, True, flow),
    ]
