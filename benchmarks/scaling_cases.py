"""The table of `python -m benchmarks scaling`: a case, or a reason, for every public function.

A case is `"name: variant": (usual size, unit, arguments)`, where `arguments(n)` gives the
arguments of the function `name` at size n. A method's first argument is its object.
"""
# ruff: noqa: E501  # one case on each line

import numpy as np
import torch

import ccnn
from benchmarks import scaling_inputs as inputs
from benchmarks.scaling_inputs import (
    BARRON,
    KERNEL,
    NORMAL,
    PROBLEM,
    fit_network,
    make_game_states,
    make_law_pair,
    make_laws,
    make_nodes,
    make_problem,
    sample_pair,
    sample_points,
    sample_scenarios,
    solve_crowd,
)


class Keywords(dict):
    """Keyword arguments, as the last item of a case's arguments."""


SILENT = Keywords(progress=False)
QUICK = Keywords(effort=0.1, progress=False)
UNCHECKED = Keywords(extrapolate=True)  # some of 100,000 random scenarios are out of range
LEVELS = [0.05, 0.5, 0.95]
CALM_START = ccnn.Gaussian(0.0, std=0.45)
MOMENT = ccnn.networks.moment_functional

LAW_COUNTS = {
    "mixture": 1000,
    "grid": 1000,
    "sample": 1000,
    "box": 1000,
    "bounded mixture": 200,
    "planar mixture": 100,
    "planar grid": 10,
}
LAW_METHODS = {
    **dict.fromkeys(["mean", "variance", "std", "covariance", "standardised"], lambda dim: ()),
    "atoms": lambda dim: (256,),
    "cdf": lambda dim: (sample_points(16, 1, dim),),
    "characteristic": lambda dim: (sample_points(16, dim),),
    "expect": lambda dim: (torch.relu,),
    "log_prob": lambda dim: (sample_points(16, 1, dim),),
    "project": lambda dim: (sample_points(4, dim),),
    "quantile": lambda dim: (LEVELS,),
    "sample": lambda dim: (100, 0),
}


def make_law_case(method, kind):
    arguments = LAW_METHODS[method](2 if kind.startswith("planar") else 1)
    return LAW_COUNTS[kind], "laws", lambda n: (make_laws(n, kind), *arguments)


def share_case(names, *case):
    """Return the same case for each of the space-separated `names`."""
    return dict.fromkeys(names.split(), case)


# fmt: off
CASES = {
    # Laws
    **{
        f"Law.{method}: {kind}": make_law_case(method, kind)
        for kind in LAW_COUNTS for method in LAW_METHODS if (method, kind) != ("log_prob", "sample")
    },
    "Law.quantile: predicted": (10_000, "laws", lambda n: (make_laws(n), LEVELS)),
    "Law.expect: smooth": (1000, "laws", lambda n: (make_laws(n), torch.square)),
    "Law.to": (10_000, "laws", lambda n: (make_laws(n), torch.float64)),
    "Law.aligned": (10_000, "laws", lambda n: (make_laws(n), sample_points(16, n, 1))),
    "Law.save": (10_000, "laws", lambda n: (make_laws(n), inputs.get_path())),
    "load": (10_000, "laws", lambda n: (inputs.save_laws(n),)),
    **share_case("Law.has_density GaussianMixture.covariances", 10_000, "laws", lambda n: (make_laws(n, "planar mixture"),)),
    "Empirical": (10_000, "points", lambda n: (sample_points(n, 10, 2), sample_points(n, 10).exp())),
    "GridLaw": (10_000, "nodes", lambda n: (make_nodes(n), sample_points(n).exp())),
    "PlanarGridLaw": (100, "by 100 nodes", lambda n: (torch.cartesian_prod(make_nodes(n), make_nodes(100)).view(n, 100, 2), torch.ones(n, 100))),
    **share_case("Gaussian Uniform", 10_000, "laws", lambda n: (-sample_points(n, 2).exp(), 1.0)),
    "GaussianMixture": (1000, "laws", lambda n: ((law := make_laws(n)).weights, law.means, law.covariances)),
    "GaussianFamily.__call__": (10_000, "laws", lambda n: (PROBLEM.initial, n, torch.Generator())),
    **share_case("value_at_risk expected_shortfall", 1000, "laws", lambda n: (make_laws(n),)),
    "tail_probability": (10_000, "laws", lambda n: (make_laws(n), Keywords(below=0.0))),
    "pairwise": (100, "laws of 100 points", lambda n: (lambda x, y: (y - x).tanh(), x := sample_points(100, n, 2), ccnn.Empirical(x))),
    "attraction": (100, "laws of 100 points", lambda n: (torch.cos, x := sample_points(100, n, 2), ccnn.Empirical(x))),
    # Equations
    "Problem.sample": (1000, "scenarios", lambda n: (PROBLEM, n, 0)),
    "Problem.sample_resolved": (1000, "scenarios", lambda n: (PROBLEM, n, 0)),
    "Scenarios": (1000, "scenarios", lambda n: ((s := sample_scenarios(n)).initial, s.path, s.times)),
    "Scenarios.coarsen": (1000, "scenarios", lambda n: (sample_scenarios(n), 2)),
    **share_case("Scenarios.path_at Scenarios.regrid", 1000, "scenarios", lambda n: (sample_scenarios(n), np.linspace(0, 2, 31))),
    "Scenarios.replace": (1000, "scenarios", lambda n: (sample_scenarios(n), Keywords(initial=NORMAL))),
    "Scenarios.to": (1000, "scenarios", lambda n: (sample_scenarios(n), torch.float64)),
    "Scenarios.save": (1000, "scenarios", lambda n: (sample_scenarios(n), inputs.get_path())),
    "MeanFieldSDE.resolve_parameters": (10_000, "scenarios", lambda n: ((p := inputs.fit_family_network()[1]).sde, p.sample(n, 0))),
    "simulate: scenarios": (100, "scenarios", lambda n: (PROBLEM.sde, sample_scenarios(n), 200)),
    "simulate: particles": (1000, "particles", lambda n: (PROBLEM.sde, sample_scenarios(20), n)),
    "simulate: steps": (200, "steps", lambda n: (PROBLEM.sde, sample_scenarios(100, n), 200, "euler")),
    "solve: scenarios": (1000, "scenarios", lambda n: (PROBLEM.sde, sample_scenarios(n))),
    "solve: steps": (200, "steps", lambda n: (PROBLEM.sde, sample_scenarios(100, n))),
    "solve: plane": (10, "scenarios", lambda n: (inputs.PLANAR_PROBLEM.sde, sample_scenarios(n, 10, inputs.PLANAR_PROBLEM), Keywords(tolerance=5e-3))),
    # Metrics
    "wasserstein: predicted and solved": (1000, "pairs", lambda n: (make_laws(n), make_laws(n, "grid"))),
    "wasserstein: mixtures": (100, "pairs", make_law_pair),
    "wasserstein: W1 of mixtures": (100, "pairs", lambda n: (*make_law_pair(n), 1)),
    "wasserstein: samples": (100_000, "points", lambda n: sample_pair(n, 1)),
    "wasserstein: planar samples": (10, "pairs of 100 points", lambda n: sample_pair(100, n, 2)),
    "sliced_wasserstein: points": (10_000, "points", lambda n: sample_pair(n, 10)),
    "sliced_wasserstein: pairs": (100, "pairs of 200 points", lambda n: sample_pair(200, n, 2)),
    "sliced_wasserstein: mixtures": (10, "pairs", lambda n: (*make_law_pair(n, "planar mixture"), 2, 16)),
    "barron: mixtures": (100, "pairs", make_law_pair),
    "barron: planar mixtures": (20, "pairs", lambda n: make_law_pair(n, "planar mixture")),
    "barron: samples": (100_000, "points", lambda n: sample_pair(n, 1)),
    "barron: samples, d = 10": (1000, "points", lambda n: sample_pair(n, 10)),
    **share_case("kolmogorov metrics.total_variation metrics.relative_entropy", 30, "pairs", make_law_pair),
    "kolmogorov: samples": (100_000, "points", lambda n: sample_pair(n, 1)),
    **share_case("flow_ipm metrics.flow_witness metrics.barron_witness", 50, "points", lambda n: sample_pair(n, 3)),
    **share_case("mmd metrics.mmd_squared metrics.mmd_witness metrics.median_length", 30, "pairs of 100 points", lambda n: sample_pair(100, n, 2)),
    "metrics.median_length: points": (1000, "points", lambda n: sample_pair(n, 2)),
    "mmd: mixtures": (100, "pairs", lambda n: (*make_law_pair(n), KERNEL)),
    **share_case("metrics.ipm metrics.witness", 10_000, "points", lambda n: (*sample_pair(n, 1), ccnn.metrics.Lipschitz())),
    "metrics.FunctionClass.__call__": (50, "points", lambda n: (ccnn.metrics.DeepBarron(), *sample_pair(n, 3))),
    **{
        f"{name}.gram": (1000, "by 300 points", lambda n, kernel=kernel: (kernel, sample_points(n, 2), sample_points(300, 2)))
        for name, kernel in inputs.KERNELS.items()
    },
    "metrics.Witness.__call__": (10_000, "points", lambda n: (ccnn.metrics.mmd_witness(*sample_pair(100, 2)), sample_points(n, 2))),
    "metrics.sup_distance": (100, "times", lambda n: sample_pair(1000, n, 1)),
    "two_sample_test: permutations": (200, "permutations", lambda n: (*sample_pair(200, 2), ccnn.mmd, n)),
    "two_sample_test: points": (1000, "points", lambda n: (*sample_pair(n, 1), BARRON)),
    "metrics.rademacher": (1000, "points", lambda n: (sample_points(n, 1), BARRON)),
    "metrics.dudley_bound": (10_000, "points", lambda n: (sample_points(n, 10),)),
    "metrics.transport_constant": (1000, "laws", lambda n: (ccnn.Gaussian(sample_points(n, 3), std=1),)),
    **share_case("metrics.fit_bias_potential metrics.fit_density", 1000, "points", lambda n: (sample_points(n, 1).clamp(-2, 2), make_nodes(41), Keywords(tolerance=0.01))),
    "metrics.FittedLaw.function": (10_000, "points", lambda n: (inputs.fit_potential(), sample_points(n, 1))),
    # Features and data
    "signature: paths": (1000, "paths", lambda n: (sample_points(n, 201, 2), 3)),
    "signature: steps": (1000, "steps", lambda n: (sample_points(100, n, 2), 3)),
    "features.fourier_moments": (1000, "laws", lambda n: (make_laws(n), sample_points(16, 1))),
    "features.ito_lift": (10_000, "paths", lambda n: (ccnn.signature(sample_points(n, 3, 2), 2),)),
    "features.legendre": (1000, "paths", lambda n: (sample_points(n, 201, 2), np.linspace(0, 1, 201), 16)),
    "features.legendre_path": (1000, "paths", lambda n: (sample_points(n, 16, 2), np.linspace(0, 1, 201))),
    "panel_windows: wide": (200_000, "rows", lambda n: inputs.make_panel(n // 500, 500)),
    "panel_windows: long": (200_000, "rows", lambda n: inputs.make_panel(n // 500, 500, is_long=True)),
    "Windows.overlap": (1000, "windows", lambda n: (inputs.make_windows(n),)),
    "Windows.split": (1000, "windows", lambda n: (windows := inputs.make_windows(n), windows.starts[n // 2])),
    # Networks
    "fit": (50, "thousandths of the effort", lambda n: (PROBLEM, 0, n / 1000, SILENT)),
    "fit_functional": (50, "thousandths of the effort", lambda n: (MOMENT, fit_network(), PROBLEM, 0, n / 1000, SILENT)),
    "fit_law": (1000, "scenarios", lambda n: (*inputs.make_examples(n), QUICK)),
    "fit_panel": (300, "windows", lambda n: (inputs.make_windows(n),)),
    "networks.fit_shards": (1000, "scenarios", lambda n: (inputs.save_shards(n), QUICK)),
    "networks.save_shard": (1000, "scenarios", lambda n: (inputs.get_path(), *inputs.make_examples(n))),
    "LawNet.forward": (10_000, "scenarios", lambda n: (fit_network(), sample_scenarios(n), UNCHECKED)),
    **share_case("LawNet.outside LawNet.estimate_error", 1000, "scenarios", lambda n: (fit_network(), sample_scenarios(n))),
    **share_case("LawNet.decode LawNet.place", 10_000, "scenarios", lambda n: (net := fit_network(), net.scaler.centre.repeat(n, 1))),
    "CylindricalNet.forward": (1000, "laws x 16 points", lambda n: (inputs.fit_functional_network(), (law := make_laws(n)).sample(16, 0), law, UNCHECKED)),
    "networks.ConditionalNet.forward": (1000, "scenarios", lambda n: (ccnn.networks.ConditionalNet(fit_network(), inputs.fit_functional_network()), torch.zeros(n, 1), sample_scenarios(n), UNCHECKED)),
    **share_case("networks.moment_functional networks.quantile_functional", 1000, "laws x 16 points", lambda n: (sample_points(16, n, 1), make_laws(n))),
    "validate": (100, "scenarios", lambda n: (fit_network(), PROBLEM, Keywords(count=n))),
    "networks.compare": (100, "laws", lambda n: (make_laws(n), make_laws(n, "grid"))),
    **share_case("networks.Report.calibration networks.Report.worst networks.Report.width plots.bands", 100, "laws", lambda n: (inputs.make_report(n),)),
    "sensitivities": (1000, "scenarios", lambda n: (fit_network(), sample_scenarios(n), lambda law: law.std[:, 0], UNCHECKED)),
    "reverse_stress_test": (1000, "particles", lambda n: (fit_network(), PROBLEM, lambda law: law.mean[:, 0], Keywords(above=0.5, initial=CALM_START, particles=n))),
    "rollout": (10, "horizons", lambda n: (*inputs.make_long_scenarios(n), UNCHECKED)),
    "calibrate": (50, "scenarios", lambda n: (*inputs.make_observed_family(n), UNCHECKED)),
    "infer_common_noise": (1, "populations", inputs.make_noise_observations),
    "inference.CommonNoisePosterior.sample": (100, "paths", lambda n: (inputs.infer_noise(1), n, 0)),
    # Games
    "solve_game": (2, "dimensions", lambda n: (inputs.make_lq_game(n),)),
    "nash_gap: exact": (100, "players", lambda n: (inputs.make_lq_game(), n)),
    **share_case("nash_gap games.play", 20, "players", lambda n: (solve_crowd(), n, Keywords(rounds=32))),
    "games.measure_exploitability": (1, "dimensions", lambda n: (ccnn.solve_game(inputs.make_lq_game(n)),)),
    "games.Equilibrium.flow": (30, "times", lambda n: (solve_crowd(), np.linspace(0, 1, n))),
    **share_case("games.Equilibrium.policy games.Equilibrium.gradient games.Equilibrium.covers", 10_000, "states", lambda n: (solve_crowd(), *make_game_states(n)[:2])),
    **share_case("Game.drift Game.running_cost", 10_000, "states", lambda n: (ccnn.games.crowd(), *make_game_states(n), sample_points(n, 1).double())),
    "Game.terminal_cost": (10_000, "states", lambda n: (ccnn.games.crowd(), *make_game_states(n)[1:])),
    "Game.clip": (10_000, "actions", lambda n: (ccnn.games.crowd(bounds=(-1, 1)), sample_points(n, 1).double())),
    **share_case("games.SystemicRisk.gain games.SystemicRisk.riccati", 1000, "times", lambda n: (ccnn.games.SystemicRisk(), np.linspace(0, 1, n))),
    # Plots and explorers, by their build time
    "plots.lines": (1000, "points", inputs.make_series),
    "plots.bars": (100, "bars", inputs.make_series),
    "plots.line": (1000, "points", lambda n: (make_nodes(n), sample_points(n))),
    "plots.figure": (10, "curves", lambda n: ([ccnn.plots.line(*sample_pair(100))] * n,)),
    "plots.panels": (2, "figures", lambda n: ([ccnn.plots.lines(*inputs.make_series(100))] * n,)),
    "plots.paths": (200, "steps", lambda n: (make_nodes(n), sample_points(30, n, 1))),
    "plots.densities": (10_000, "points", lambda n: ({"sample": sample_points(n, 1), "law": NORMAL},)),
    "plots.ellipses": (10_000, "points", lambda n: ({"sample": sample_points(n, 2)},)),
    "plots.heat_map": (100, "times", lambda n: (make_nodes(n), make_laws(n))),
    "plots.calibration": (100, "laws", lambda n: ({"network": inputs.make_report(n)},)),
    "plots.training_curves": (100, "evaluations", lambda n: (inputs.make_history(n),)),
    "plots.witness_curves": (1000, "points", lambda n: ({"W1": ccnn.metrics.witness(*sample_pair(n, 1), ccnn.metrics.Lipschitz())},)),
    "plots.gap_curves": (10, "copies of a table", lambda n: ({"banks": inputs.read_results("nash", "game == 'systemic'", n)},)),
    "plots.posterior_band": (1, "populations", lambda n: (inputs.infer_noise(n),)),
    "plots.stress": (1000, "particles", lambda n: (ccnn.reverse_stress_test(fit_network(), PROBLEM, lambda law: law.mean[:, 0], above=0.5, initial=CALM_START, particles=n),)),
    **share_case("plots.policy_curves plots.policy_and_flow", 1, "dimensions", lambda n: (ccnn.solve_game(inputs.make_lq_game(n)),)),
    "explore: laws": (1000, "laws", lambda n: (make_laws(n),)),
    "explore: samples": (300, "points", lambda n: tuple(map(ccnn.Empirical, sample_pair(n, 1)))),
    "explore: scenarios": (1000, "scenarios", lambda n: (sample_scenarios(n),)),
    **share_case("explore explorers.explore_simulator explorers.explore_encoder", 200, "steps", lambda n: (make_problem(n),)),
    "explorers.explore_mdn": (200, "steps", lambda n: (make_problem(n), fit_network())),
    "explorers.explore_training": (200, "steps", lambda n: (make_problem(n),)),
    "explorers.explore_cylindrical": (200, "steps", lambda n: (inputs.fit_functional_network(), fit_network(), make_problem(n))),
    "explorers.Explorer.to_figure": (3, "slider positions", lambda n: (ccnn.explore(make_laws(100)), None, n)),
}
# The docstring of each of these functions says that its time is quadratic.
QUADRATIC_CASES = {
    "pairwise: points": (500, "points", lambda n: (lambda x, y: (y - x).tanh(), x := sample_points(n, 2), ccnn.Empirical(x))),
    "attraction: points": (1000, "points", lambda n: (torch.cos, x := sample_points(n, 2), ccnn.Empirical(x))),
    "mmd: points": (1000, "points", lambda n: sample_pair(n, 2)),
    "two_sample_test: MMD": (300, "points", lambda n: sample_pair(n, 2)),
    "wasserstein: planar points": (100, "points", lambda n: sample_pair(n, 2)),
    "barron: planar points": (50, "points", lambda n: sample_pair(n, 2)),
}
CASES |= QUADRATIC_CASES
# fmt: on

# Patterns of `fnmatch`, separated by spaces.
REASONS = {
    "declares an equation, a game, a function class or a setting": """
        Absorbing Reflecting CommonFactor Diagonal MeanFieldSDE Problem GaussianFamily models.*
        MeanFieldSDE.bind MeanFieldSDE.common_noises MeanFieldSDE.with_analysis_cache Game LQGame
        games.SystemicRisk games.SystemicRisk.sde games.crowd games.Equilibrium.problem
        games.Equilibrium.sde games.Equilibrium.with_game *Kernel metrics.*Barron metrics.Flow
        metrics.Lipschitz metrics.Parametric metrics.Constants* networks.*Recipe*
        networks.Schedule* networks.ConditionalNet""",
    "is an abstract class, an error, or the result of a function that has a case": """
        Law BoundedMixture LawNet CylindricalNet Windows *Error games.*Equilibrium games.NashGap
        games.Play inference.Calibration inference.CommonNoisePosterior metrics.FittedLaw
        metrics.FunctionClass metrics.TwoSampleTest metrics.Witness networks.Report
        networks.Sensitivities networks.StressTest""",
    "returns a view, or reads or reduces a stored value": """
        *.batch_shape *.dim *.dtype *.device *.detach *.expand *.factors *.horizon *.times *.path
        *.parameter_defaults *.parameter_ranges *.is_discrete *.survival_probability
        *.has_common_noise BoundedMixture.latent Empirical.*weight* GaussianMixture.variances
        MeanFieldSDE.can_lose_mass MeanFieldSDE.has_* MeanFieldSDE.parameters
        networks.Report.*error networks.Report.log_likelihood networks.Sensitivities.*
        networks.StressTest.probability inference.Calibration.*
        inference.CommonNoisePosterior.compute_band""",
    "acts on one trained network or solved game": """
        *Net.save *Net.?et_extra_state games.Equilibrium.save games.Equilibrium.to
        games.Equilibrium.exploitability metrics.FittedLaw.check""",
    "evaluates a formula in a few numbers": """
        metrics.SamplingBounds* metrics.process_bound features.signature_words plots.colour""",
    "draws one selection of a published table, of fixed size": "plots.rate_curves plots.tail_curves",
    "is a widget, or an explorer with no input; `benchmarks.explorer` times redraws": """
        explorers.Explorer explorers.Explorer.redraw explorers.Explorer.set_controls
        explorers.Explorer.values explorers.View explorers.counter explorers.menu explorers.notches
        explorers.slider explorers.explore_ipm""",
}
