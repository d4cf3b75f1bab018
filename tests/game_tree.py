"""A brute-force equilibrium on binary trees of shocks, which shares no code with ccnn.

The drift is the action and the action costs a^2 / 2. So exp(-V / sigma^2) solves a linear equation
between two branchings, at which the value V is the mean over both branches.
"""

import numpy as np

NODES = np.linspace(-2.5, 3.5, 241)  # the state minus the common noise so far
DAMPING, MASS_TOLERANCE, MAX_ITERATION_COUNT = 0.5, 1e-8, 300


class TreeLaws:
    """The laws of all tree nodes at one time; each statistic has shape (nodes, 1)."""

    def __init__(self, x, masses):
        self.x, self.masses = x, masses
        self.mean = (masses * x).sum(1, keepdims=True)
        self.variance = (masses * (x - self.mean) ** 2).sum(1, keepdims=True)
        self.std = self.variance**0.5

    def quantile(self, level):
        cdfs = self.masses.cumsum(1) - self.masses / 2
        return np.array([[np.interp(level, cdf, x)] for cdf, x in zip(cdfs, self.x)])


def solve_on_tree(
    running_cost, terminal_cost, step_count, sigma, sigma0, initial_mean, initial_std
):
    """Return the cost, the expected final mean and variance, and the action at time 0 on NODES."""
    dt = 1 / step_count
    kernel = np.exp(-((NODES[:, None] - NODES) ** 2) / (sigma**2 * dt))  # half a step
    kernel /= kernel.sum(1, keepdims=True)
    states = [NODES[None]]
    for _ in range(step_count):
        shocks = np.tile([[-1], [1]], (len(states[-1]), 1)) * sigma0 * dt**0.5
        states.append(states[-1].repeat(2, 0) + shocks)
    initial = np.exp(-((NODES - initial_mean) ** 2) / (2 * initial_std**2))[None]
    initial /= initial.sum()
    masses = [initial.repeat(len(x), 0) for x in states]
    for _ in range(MAX_ITERATION_COUNT):
        laws = [TreeLaws(x, mass) for x, mass in zip(states, masses)]
        discounts = [np.exp(-running_cost(law.x, law) * dt / 2 / sigma**2) for law in laws]
        desirability = np.exp(-terminal_cost(states[-1], laws[-1]) / sigma**2)
        targets = []
        for k in range(step_count, 0, -1):
            end = desirability * discounts[k]
            branches = end @ kernel.T
            middle = np.sqrt(branches[::2]) * np.sqrt(branches[1::2])
            desirability = middle @ kernel.T * discounts[k - 1]
            targets.append((middle, end))
        response = [initial]
        for middle, end in targets[::-1]:
            mass = (response[-1] / (middle @ kernel.T) @ kernel * middle).repeat(2, 0)
            response.append(mass / (end @ kernel.T) @ kernel * end)
        change = max(abs(new - old).max() for new, old in zip(response, masses))
        masses = [old + DAMPING * (new - old) for new, old in zip(response, masses)]
        if change < MASS_TOLERANCE:
            value = -(sigma**2) * np.log(desirability[0])
            summary = [initial[0] @ value, laws[-1].mean.mean(), laws[-1].variance.mean()]
            return np.concatenate([summary, -np.gradient(value, NODES)])
    raise RuntimeError(f"The best responses still change a mass by {change:.2g}.")


def extrapolate_trees(running_cost, terminal_cost, step_counts=(4, 6, 8), **options):
    """Return `solve_on_tree`, extrapolated to a time step of 0."""
    results = [solve_on_tree(running_cost, terminal_cost, n, **options) for n in step_counts]
    return np.polyfit(1 / np.array(step_counts), results, len(step_counts) - 1)[-1]
