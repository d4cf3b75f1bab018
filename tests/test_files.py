"""Saving, loading, and files from released formats."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import ccnn
from ccnn.utils.serialisation import read_file

FIXTURES = Path(__file__).parent / "data" / "format-1"
LAWS = ["empirical", "weighted", "gaussian", "mixture", "uniform", "grid"]
NETWORKS = ["lawnet", "any-time", "planar", "cylindrical", "conditional"]


def compute_outputs(name, loaded, directory=FIXTURES):
    """What a user would read off a saved object."""
    if name in LAWS:
        return loaded.quantile([0.1, 0.6])
    if "scenarios" in name:
        return torch.cat([loaded.path.flatten(), loaded.times, loaded.initial.std.flatten()])
    scenarios = ccnn.load(directory / f"{'planar-' * (name == 'planar')}scenarios.safetensors")
    if name == "cylindrical":
        return loaded([-0.5, 1], scenarios.initial, extrapolate=True)
    if name == "conditional":
        return loaded([-0.5, 1], scenarios)
    law = loaded(scenarios, 0.33 if name == "any-time" else None)
    return torch.cat([law.quantile([0.1, 0.6]).flatten(), law.covariance.flatten()])


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, name) for name in (*LAWS, "scenarios", *NETWORKS)]
    + [(2, name) for name in ("lawnet", "any-time", "conditional")]
    + [(3, "lawnet"), (4, "conditional")],
)
def test_released_formats_open_whole_and_save_again(version, name, tmp_path):
    """These files never change: every later release must give the same answers from them."""
    directory = FIXTURES.with_name(f"format-{version}")
    expected = torch.tensor(json.loads((directory / "answers.json").read_text())[name])
    loaded = ccnn.load(directory / f"{name}.safetensors")
    assert_close(compute_outputs(name, loaded, directory).float(), expected, atol=1e-5, rtol=1e-4)
    loaded.save(tmp_path / "new" / "again")
    again = ccnn.load(tmp_path / "new" / "again")
    assert type(again) is type(loaded)
    assert torch.equal(
        compute_outputs(name, again, directory), compute_outputs(name, loaded, directory)
    )


@pytest.mark.parametrize(("version", "expected"), [(1, [0, 0]), (2, [1, 0]), (3, [1, 1])])
def test_each_format_keeps_its_own_path_limits(version, expected):
    net = ccnn.load(FIXTURES.with_name(f"format-{version}") / "lawnet.safetensors")
    times = torch.linspace(0, net.horizon, 401)
    zigzag = 0.7 * (torch.arange(401) * torch.pi / 2).sin()
    paths = torch.stack([zigzag, 5.0 * (torch.arange(401) == 200)])[..., None]
    start = ccnn.load(FIXTURES / "scenarios.safetensors").initial[0]
    start = start if version == 1 else ccnn.Gaussian(0, std=0.4)
    assert net.outside(ccnn.Scenarios(start, paths, times)).tolist() == expected


def compute_extended_outputs(name, loaded, directory):
    """What a user would read off the objects that format 4 added."""
    if name == "equilibrium":
        values = [
            loaded.policy(0.3, [-0.5, 1], ccnn.Gaussian(0.2, std=0.5)),
            torch.tensor(loaded.cost),
        ]
    elif isinstance(loaded, ccnn.Law):
        values = [
            loaded.quantile([0.1, 0.6]),
            loaded.survival_probability,
            *loaded.factors.values(),
        ]
    else:
        scenarios = ccnn.load(directory / f"{name}-scenarios.safetensors")
        law = loaded(scenarios, extrapolate=True)
        values = [compute_extended_outputs("law", law, directory), loaded.outside(scenarios)]
        values.append(loaded.estimate_error(scenarios).log())
    return torch.cat([value.flatten().float() for value in values])


@pytest.mark.parametrize(
    "name", ["population", "samples", "plane", "bounded", "graded", "lattice", "equilibrium"]
)
def test_format_4_keeps_its_optional_parts(name, tmp_path):
    directory = FIXTURES.with_name("format-4") / "optional"
    expected = torch.tensor(json.loads((directory / "answers.json").read_text())[name])
    ccnn.load(directory / f"{name}.safetensors").save(tmp_path / "again")
    for path in (directory / f"{name}.safetensors", tmp_path / "again"):
        actual = compute_extended_outputs(name, ccnn.load(path), directory)
        assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_format_4_keeps_its_required_grid_and_particle_limit():
    net = ccnn.load(FIXTURES.with_name("format-4") / "conditional.safetensors")
    assert (len(net.law.required_grid), net.functional.min_particles) == (11, 20)


def test_format_3_keeps_its_feature_dependence():
    net = ccnn.load(FIXTURES.with_name("format-3") / "tied.safetensors")
    starts = ccnn.Gaussian([[1.2], [1.2]], std=[[0.24], [0.2]])  # trained on a fifth of the mean
    assert net.outside(ccnn.Scenarios(starts, torch.zeros(2, 2, 1), [0, 1])).tolist() == [0, 1]


def test_a_network_predicts_without_the_users_code(fitted_double_well, tmp_path):
    problem, net = fitted_double_well
    scenarios = problem.sample(3, seed=0)
    net.save(tmp_path / "net"), scenarios.save(tmp_path / "scenarios")
    code = "import ccnn; net = ccnn.load('net'); net(ccnn.load('scenarios')).save('law')"
    environment = os.environ | {"PYTHONPATH": str(Path(ccnn.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    assert_close(ccnn.load(tmp_path / "law").means, net(scenarios).means)
    again = ccnn.load(tmp_path / "net")
    assert (again.history, again.report) == (net.history, net.report)


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_load_names_the_cause_of_an_unreadable_file(tmp_path):
    path, marker = tmp_path / "file", tmp_path / "ran"
    ccnn.Gaussian([0, 1], std=1).save(path)
    whole = path.read_bytes()

    def with_metadata(**metadata):
        return safetensors.torch.save({"a": torch.ones(1)}, metadata)

    for data, message in [
        *((whole[:size], "truncated") for size in (0, 5, 40, len(whole) - 1)),
        (pickle.dumps(TouchOnUnpickle(marker)), "not a ccnn file"),
        (b"date,price\n2020-01-01,3\n", "not a ccnn file"),
        (with_metadata(format="pt"), "not a ccnn file"),
        (with_metadata(format="ccnn", version="99", object="{}"), "newer format.*Upgrade"),
        (
            with_metadata(format="ccnn", version="1", object='{"kind": "Path", "state": {}}'),
            "damaged",
        ),
        (with_metadata(format="ccnn", version="1", object='{"dict": {}}'), "checkpoint or a shard"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=message):
            ccnn.load(path)
    assert not marker.exists()
    with pytest.raises(FileNotFoundError, match="no file"):
        ccnn.load(tmp_path)


@pytest.mark.skipif(os.name != "posix", reason="sends SIGKILL")
def test_a_kill_while_saving_leaves_the_previous_file(tmp_path):
    path = tmp_path / "law"
    ccnn.Gaussian(1, std=1).save(path)
    code = f"""
import os, signal, ccnn
os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
ccnn.Gaussian(2, std=1).save({str(path)!r})
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert ccnn.load(path).mean.item() == 1


@pytest.mark.parametrize("damage", ["zeroed end", "flipped bit", "edited horizon", "old version"])
def test_load_raises_on_a_damaged_file(damage, fitted_double_well, tmp_path):
    path = tmp_path / "net"
    fitted_double_well[1].save(path)
    data = path.read_bytes()
    damaged = {
        "zeroed end": data[:-1024] + bytes(1024),
        "flipped bit": data[:-5000] + bytes([data[-5000] ^ 1]) + data[-4999:],
        "edited horizon": data.replace(rb"\"horizon\": 2.0", rb"\"horizon\": 3.0"),
        "old version": data.replace(b'"version":"4"', b'"version":"3"'),
    }[damage]
    assert damaged != data
    path.write_bytes(damaged)
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        ccnn.load(path)


def fit_tiny_network(horizon=1, sigma=0.5, sigma0=0.25, seed=0, checkpoint=None):
    """With the defaults, this is the fit that the checkpoint fixture interrupted at step 50."""
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: x - x**3 + 0.25 * (mu.mean - x), sigma, sigma0)
    problem = ccnn.Problem(sde, ccnn.GaussianFamily((-0.3, 0.3), (0.3, 0.6)), horizon, 20)
    schedule = ccnn.networks.Schedule(steps=100)
    recipe = ccnn.networks.Recipe(scenarios=256, width=8, components=3, schedule=schedule)
    return problem, ccnn.fit(problem, seed, recipe=recipe, checkpoint=checkpoint, progress=False)


def test_load_state_dict_loads_a_whole_network_or_nothing():
    (problem, net), (_, longer), (_, sibling) = (
        fit_tiny_network(**options) for options in ({}, {"horizon": 2}, {"sigma": 0.6})
    )
    scenarios = problem.sample(5, seed=1)
    expected = net(scenarios).mean
    with pytest.raises(ValueError, match=r"horizon` is 2\.0; expected 1\.0"):
        net.load_state_dict(longer.state_dict())
    assert torch.equal(net(scenarios).mean, expected)
    net.load_state_dict(sibling.state_dict())
    assert torch.equal(net(scenarios).mean, sibling(scenarios).mean)
    assert (net.report, net.history) == (sibling.report, sibling.history)


@pytest.fixture
def released_checkpoint(tmp_path):
    return shutil.copy(FIXTURES.with_name("format-3") / "checkpoint.safetensors", tmp_path)


@pytest.mark.parametrize("roundoff_error", [0, 1e-7])
def test_fit_resumes_a_format_3_checkpoint(released_checkpoint, roundoff_error):
    """The perturbed `sigma` stands for another processor's roundoff."""
    expected = read_file(released_checkpoint)["history"]["validation"]
    _, net = fit_tiny_network(sigma=0.5 + roundoff_error, checkpoint=released_checkpoint)
    assert net.history["validation"][: len(expected)] == expected
    assert net.history["step"][-1] == 100


@pytest.mark.parametrize("change", [{"sigma": 0.502}, {"sigma0": 0.252}, {"seed": 1}])
def test_fit_rejects_a_checkpoint_of_other_data(released_checkpoint, change):
    with pytest.raises(ValueError, match="not a checkpoint of this fit"):
        fit_tiny_network(checkpoint=released_checkpoint, **change)


def test_a_format_3_checkpoint_of_a_default_fit_resumes_with_its_recipe(tmp_path):
    """Release 0.2.0 wrote the fixture at step 20 of `fit(problem, effort=0.02)`."""
    path = FIXTURES.with_name("format-3") / "default-fit" / "checkpoint.safetensors"
    options = {"checkpoint": shutil.copy(path, tmp_path), "progress": False}
    sde = ccnn.MeanFieldSDE(lambda t, x, mu: x - x**3 + 0.25 * (mu.mean - x), 0.5, 0.25)
    problem = ccnn.Problem(sde, ccnn.GaussianFamily((-0.3, 0.3), (0.3, 0.6)), 1, 20)
    expected = read_file(path)["history"]["validation"]
    net = ccnn.fit(problem, recipe=ccnn.networks.Recipe.default(0.02), **options)
    assert net.history["validation"][: len(expected)] == expected
    assert net.history["step"][len(expected) - 1] == 20 and net.history["step"][-1] == 40


def test_fit_shards_reads_a_format_3_shard(tmp_path):
    path = FIXTURES.with_name("format-3") / "shard.safetensors"
    shard = read_file(path, ccnn.Scenarios, ccnn.Gaussian, ccnn.Empirical)
    net = ccnn.networks.fit_shards([path, path], effort=0.05, scratch=tmp_path, progress=False)
    errors = net(shard["scenarios"]).mean - shard["laws"].mean
    assert errors.std() < 0.7 * shard["laws"].mean.std()
