"""Equivalent layouts of a panel give equal windows, and ambiguous input raises an error."""

import copy
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import stats

import ccnn
from ccnn.mdn.fit.ensemble import fit_ensemble

DAYS = pd.bdate_range("2021-01-01", periods=61)
GENERATOR = np.random.default_rng(0)
DRIVER = pd.Series(GENERATOR.normal(size=61).cumsum().round(3), DAYS)
WIDE = pd.DataFrame(GENERATOR.normal(size=(61, 5)).round(3), DAYS, list("abcde"))
WIDE = WIDE.mask(GENERATOR.random(WIDE.shape) < 0.2)
LONG = WIDE.rename_axis("day").reset_index().melt("day", var_name="bank", value_name="x")
KEYS = {"date": "day", "unit": "bank", "value": "x"}


def assert_windows_equal(a, b):
    def get_tensors(windows):
        return [windows.scenarios.path, *windows.scenarios.initial.atoms(), *windows.laws.atoms()]

    torch.testing.assert_close(get_tensors(a), get_tensors(b), rtol=0, atol=0)


def test_panel_windows_contain_the_rows_of_their_dates():
    windows = ccnn.panel_windows(WIDE, DRIVER, 10)
    assert (list(windows.starts), list(windows.ends)) == (list(DAYS[:-1:10]), list(DAYS[10::10]))
    for k, (start, end) in enumerate(zip(windows.starts, windows.ends)):
        assert windows.scenarios.path[k, :, 0].tolist() == list(DRIVER[start:end] - DRIVER[start])
        for law, row in ((windows.scenarios.initial[k], start), (windows.laws[k], end)):
            values = sorted(WIDE.loc[row].dropna())
            assert law.points[law.weights > 0, 0].tolist() == values
            assert law.variance.item() == pytest.approx(np.var(values))


def shuffle_rows(table):
    return table.sample(frac=1, random_state=0)


def format_dates(table, date_format):
    return table.set_axis(table.index.strftime(date_format))


def add_empty_rows(table):
    return shuffle_rows(table.reset_index(drop=True).reindex(range(len(table) + 3)))


def reload_from_csv(table, **options):
    return pd.read_csv(io.StringIO(table.to_csv(index=False) + ",,\n"), **options)


def round_trip_csv(table):
    return pd.read_csv(io.StringIO(table.to_csv()))


def convert_to_polars(table):
    return pl.read_csv(io.StringIO(table.to_csv(index=False)), try_parse_dates=True)


WIDE_ROWS = WIDE.rename_axis("day").reset_index()
DRIVER_ROWS = DRIVER.rename("market").rename_axis("day").reset_index()
DATE_KEY = {"date": "day"}

EQUIVALENT_INPUTS = {
    "saved index in the panel": (round_trip_csv(WIDE_ROWS), DRIVER, DATE_KEY),
    "saved index in the driver": (WIDE_ROWS, round_trip_csv(shuffle_rows(DRIVER_ROWS)), DATE_KEY),
    "index saved twice": (
        round_trip_csv(round_trip_csv(shuffle_rows(WIDE_ROWS))),
        DRIVER,
        DATE_KEY,
    ),
    "saved index, long": (round_trip_csv(LONG.dropna()), DRIVER, {"date": "day", "unit": "bank"}),
    "saved index of dates": (round_trip_csv(WIDE), round_trip_csv(DRIVER), {}),
    "saved index, polars": (pl.read_csv(io.StringIO(WIDE_ROWS.to_csv())), DRIVER, DATE_KEY),
    "empty driver column": (WIDE, DRIVER.to_frame().assign(**{"Unnamed: 2": np.nan}), {}),
    "blank columns": (
        LONG.assign(note=" "),
        DRIVER_ROWS.assign(u="", v=None).set_axis(["day", "market", "", ""], axis=1),
        {"date": "day", "unit": "bank"},
    ),
    "polars, wide": (convert_to_polars(WIDE_ROWS), convert_to_polars(DRIVER_ROWS), DATE_KEY),
    "polars, long": (convert_to_polars(add_empty_rows(LONG)), DRIVER, KEYS),
    "unit relabelled, long": (
        LONG.assign(bank=LONG["bank"].mask(LONG["day"] > DAYS[9], LONG["bank"].str.upper() + " ")),
        DRIVER,
        KEYS,
    ),
    "unit relabelled, wide": (
        pd.concat([WIDE[:9], WIDE[9:].rename(columns=str.upper)]),
        DRIVER,
        {},
    ),
    "periods, stacked by unit": (WIDE.to_period("D").unstack(), DRIVER, {}),
    "shuffled": (shuffle_rows(WIDE)[list("caedb")], shuffle_rows(DRIVER), {}),
    "iso text": (format_dates(WIDE, "%Y-%m-%d"), DRIVER, {}),
    "text in both": (format_dates(WIDE, " %Y%m%d"), format_dates(DRIVER, "%Y-%m-%dT%H:%M"), {}),
    "day first": (shuffle_rows(format_dates(WIDE, "%d.%m.%Y")), DRIVER, {}),
    "month first": (shuffle_rows(format_dates(WIDE, "%m/%d/%Y")), DRIVER, {}),
    "month names": (format_dates(WIDE, "%d %b %Y"), DRIVER, {}),
    "date objects": (WIDE.set_axis(DAYS.date), DRIVER, {}),
    "mixed dates": (WIDE.set_axis([*DAYS[:9], *DAYS[9:].astype(str)]), DRIVER, {}),
    "periods": (WIDE.to_period("D"), DRIVER.set_axis(DAYS.as_unit("s")), {}),
    "one zone": (WIDE.tz_localize("Asia/Tokyo"), DRIVER, {}),
    "two zones": (WIDE.tz_localize("UTC"), DRIVER.tz_localize("UTC").tz_convert("Asia/Tokyo"), {}),
    "numbered dates": (WIDE.reset_index(drop=True), DRIVER.reset_index(drop=True), {}),
    "nullable": (WIDE.astype("Float64"), DRIVER.to_frame(), {}),
    "empty unit and date": (
        WIDE.reindex([*DAYS, pd.NaT, DAYS[0] + pd.Timedelta("1D")]).assign(f=None),
        DRIVER,
        {},
    ),
    "date column": (
        add_empty_rows(WIDE.assign(day=DAYS)),
        add_empty_rows(DRIVER.to_frame().assign(day=DAYS)),
        {"date": "day"},
    ),
    "long": (LONG, DRIVER, KEYS),
    "long, ragged": (shuffle_rows(LONG.dropna()).assign(note="text"), DRIVER, KEYS),
    "long, empty rows": (add_empty_rows(LONG), DRIVER, KEYS),
    "long, categories": (LONG.astype({"day": "category", "bank": "category"}), DRIVER, KEYS),
    "long, from a file": (reload_from_csv(LONG), DRIVER, {"date": "day", "unit": "bank"}),
    "long, all text": (reload_from_csv(LONG, dtype=str, keep_default_na=False), DRIVER, KEYS),
    "long, dates in the index": (LONG.set_index("day"), DRIVER, {"unit": "bank"}),
    "stacked": (LONG.set_index(["day", "bank"])["x"], DRIVER, {}),
    "stacked by unit": (LONG.set_index(["bank", "day"]), DRIVER, {}),
    "stacked, named": (LONG.set_index(["bank", "day"]), DRIVER, KEYS),
    "stacked, date named": (LONG.set_index(["bank", "day"]), DRIVER, {"date": "day"}),
}


@pytest.mark.parametrize("name", EQUIVALENT_INPUTS)
def test_panel_windows_are_equal_for_equivalent_inputs(name):
    panel, driver, keys = EQUIVALENT_INPUTS[name]
    copies = copy.deepcopy((panel, driver))
    windows = ccnn.panel_windows(panel, driver, 3, **keys)
    assert_windows_equal(windows, ccnn.panel_windows(WIDE, DRIVER, 3))
    assert panel.equals(copies[0]) and driver.equals(copies[1])


def replace_cell(table, row, column, value):
    table = table.astype({column: object})
    table.loc[row, column] = value
    return table


INVALID_INPUTS = {
    "duplicate units on 2021-01-06: 'a', 'A '": (
        pd.concat([LONG.fillna(0), LONG[3:4].assign(bank="A ", x=1)]),
        DRIVER,
        KEYS,
    ),
    "duplicate units on .*: 'b', ' B'": (WIDE.assign(**{" B": 1.0}), DRIVER, {}),
    "'index' of `panel` could be row numbers": (WIDE_ROWS[::2].reset_index(), DRIVER, DATE_KEY),
    "'id' of `driver` could be row numbers": (
        WIDE_ROWS,
        shuffle_rows(DRIVER_ROWS.assign(id=range(1, 62))),
        DATE_KEY,
    ),
    "each of its columns \\('u', 'v'\\); got 0": (
        WIDE,
        pd.concat({"u": DRIVER[:9], "v": DRIVER[9:]}, axis=1),
        {},
    ),
    "'Unnamed: 0' of `panel` could be row numbers": (
        round_trip_csv(WIDE.reset_index(drop=True)).set_axis(range(100, 161)),
        DRIVER.set_axis(range(100, 161)),
        {},
    ),
    "got polars.*LazyFrame": (convert_to_polars(WIDE_ROWS).lazy(), DRIVER, DATE_KEY),
    "duplicate keys: 2021-01-06 / a": (
        pd.concat([LONG, LONG[3:4].assign(x=1), LONG[3:4].assign(x=2)]),
        DRIVER,
        KEYS,
    ),
    "`panel` has duplicate keys: 2021-01-04": (
        pd.concat([WIDE, format_dates(WIDE[1:2], "%Y-%m-%d")]),
        DRIVER,
        {},
    ),
    "`driver` has duplicate keys: 2021-01-05": (WIDE, pd.concat([DRIVER, DRIVER[2:3]]), {}),
    "duplicate columns: a": (WIDE[["a", "b", "a"]], DRIVER, {}),
    "no value on these dates of `panel`: 2021-01-06, 2021-01-07\\.": (
        WIDE,
        DRIVER.drop(DAYS[3:5]),
        {},
    ),
    "no value on these dates of `panel`: 2021-01-08\\.": (WIDE, DRIVER.mask(DAYS[5] == DAYS), {}),
    "and 56 more": (WIDE.reset_index(drop=True), DRIVER, {}),
    "day or the month first: 04/01/2021": (format_dates(WIDE[:6], "%d/%m/%Y"), DRIVER, {}),
    "cannot be read: Total": (WIDE.rename({DAYS[-1]: "Total"}), DRIVER, {}),
    "no date, in the rows at positions 7": (
        replace_cell(LONG.fillna(0), 7, "day", None),
        DRIVER,
        KEYS,
    ),
    "no unit": (replace_cell(LONG.fillna(0), 7, "bank", " "), DRIVER, KEYS),
    "'x'.*got 1,5 in row 7": (replace_cell(LONG, 7, "x", "1,5"), DRIVER, KEYS),
    "'b'.*got -inf in row 2021-01-04": (replace_cell(WIDE, DAYS[1], "b", -np.inf), DRIVER, {}),
    "'day'.*`date=`, `unit=` and `value=`": (LONG, DRIVER, {}),
    "`unit` is 'firm'": (LONG, DRIVER, KEYS | {"unit": "firm"}),
    "`value=`": (LONG.assign(y=1), DRIVER, {"date": "day", "unit": "bank"}),
    "column of units": (LONG, DRIVER, {"date": "day", "value": "x"}),
    "must be a pandas": (WIDE.to_numpy(), DRIVER, {}),
    "all of its values are missing": (WIDE * np.nan, DRIVER, {}),
    "is empty": (WIDE[:0], DRIVER, {}),
    "two dates": (WIDE[:1], DRIVER, {}),
    "are 100 apart": (WIDE, DRIVER, {"steps": 100}),
    "not both": (WIDE, DRIVER, {"steps": 5, "span": "7D"}),
    "fixed length of time": (WIDE, DRIVER, {"span": 7}),
}


@pytest.mark.parametrize("message", INVALID_INPUTS)
def test_panel_windows_raises_descriptive_errors_for_invalid_inputs(message):
    panel, driver, options = INVALID_INPUTS[message]
    with pytest.raises((ValueError, TypeError), match=message):
        ccnn.panel_windows(panel, driver, **options)


def test_panel_windows_supports_several_coordinates_and_drivers():
    long = LONG.assign(y=(2 * LONG["x"]).mask(LONG["bank"] == "a"))
    drivers = pd.concat({"up": DRIVER, "down": -DRIVER}, axis=1)
    windows = ccnn.panel_windows(long, drivers, 10, **KEYS | {"value": ["x", "y"]})
    means = WIDE.loc[windows.ends, "b":].mean(axis=1).to_numpy()
    assert windows.laws.mean.numpy() == pytest.approx(means[:, None] * [1, 2])
    assert torch.equal(windows.scenarios.path[..., 0], -windows.scenarios.path[..., 1])


def test_panel_windows_with_uneven_dates_preserve_increments_and_skip_gaps():
    rows = [0, 10, 19, 30, 50, 60]
    windows = ccnn.panel_windows(WIDE.iloc[rows], DRIVER)
    assert list(windows.starts) == list(DAYS[[0, 10, 19, 50]])
    for path, start, end in zip(windows.scenarios.path[..., 0], windows.starts, windows.ends):
        assert path[-1].item() == DRIVER[end] - DRIVER[start]
        assert path.diff().square().sum().item() == pytest.approx(
            (DRIVER[start:end].diff() ** 2).sum()
        )
    assert len(ccnn.panel_windows(WIDE.iloc[rows], DRIVER, slack=1)) == 5


def test_panel_windows_with_span_put_each_increment_on_its_calendar_day():
    windows = ccnn.panel_windows(WIDE, DRIVER, span="14D")
    assert set(windows.ends - windows.starts) == {pd.Timedelta("14D")}
    days = (DAYS[:11] - DAYS[0]).days
    assert windows.scenarios.path[0, days, 0].tolist() == list(DRIVER.iloc[:11] - DRIVER.iloc[0])
    numbered = (table.set_axis((DAYS - DAYS[0]).days * 0.5) for table in (WIDE, DRIVER))
    assert_windows_equal(windows, ccnn.panel_windows(*numbered, span=7))


@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_split_drops_the_windows_that_contain_a_cut(zone):
    windows = ccnn.panel_windows(WIDE.tz_localize(zone), DRIVER, 10, stride=1)
    first, second, third = windows.split("2021-01-29", DAYS[40])
    assert [len(part) for part in (first, second, third)] == [11, 11, 11]
    assert first.ends.max() <= second.starts.min() and second.ends.max() <= third.starts.min()
    assert_windows_equal(third, windows[-11:])
    assert 9 < windows.overlap <= 10 and windows[::10].overlap == 1
    for cut, message in (("2030", "no window"), (0.8, "must be a date")):
        with pytest.raises((ValueError, TypeError), match=message):
            windows.split(cut)


@pytest.mark.parametrize("unit", [1, 1e-7, 1e5])
def test_fit_panel_learns_path_dependence_at_any_driver_scale(unit):
    generator = np.random.default_rng(1)
    increments = generator.normal(size=(400, 10))
    centres = increments @ np.linspace(0, 1, 10)
    panel = pd.DataFrame(
        centres[:, None] + 0.5 * generator.normal(size=(400, 20)), 10 * np.arange(1, 401)
    )
    driver = pd.Series(unit * np.append(0, increments.cumsum()))
    past, future = ccnn.panel_windows(panel, driver).split(3000)
    report = ccnn.validate(ccnn.fit_panel(past), future)
    best = ccnn.networks.compare(ccnn.Gaussian(centres[-len(future) :, None], std=0.5), future.laws)
    assert report.log_likelihood > best.log_likelihood - 0.03


def test_fit_panel_on_stocks_beats_a_pooled_gaussian_on_later_years(tmp_path):
    from skfolio import datasets

    returns, index = (
        np.log(datasets.load_sp500_dataset()).diff(21),
        np.log(datasets.load_sp500_index()),
    )
    past, future = ccnn.panel_windows(returns, index, 21).split("2015")
    ccnn.fit_panel(past).save(tmp_path / "net")
    net = ccnn.load(tmp_path / "net")
    report = ccnn.validate(net, future)
    pooled = ccnn.Gaussian(past.laws.points.mean(), std=past.laws.points.std())
    assert report.log_likelihood > ccnn.networks.compare(pooled, future.laws).log_likelihood + 0.15
    assert report.error < 1.3 * report.floor
    assert report.worst(1).index.name == "end"
    crisis = future[future.ends.year == 2020]
    ratio = net(crisis.scenarios).std / crisis.laws.std
    assert ratio.min() > 1 / 3 and ratio.max() < 3
    with pytest.raises(ValueError, match="needs 16"):
        ccnn.fit_panel(crisis)


@pytest.mark.parametrize("layout", [lambda table: table, shuffle_rows])
def test_driver_of_returns_or_changes_gives_the_windows_of_its_levels(layout):
    expected = ccnn.panel_windows(WIDE, DRIVER, 10).scenarios.path
    drivers = {"changes": DRIVER.diff(), "returns": np.exp(DRIVER).pct_change()}
    for kind, driver in drivers.items():
        for variant in (driver, driver.fillna(0.3)):  # the first row's change is in no window
            windows = ccnn.panel_windows(WIDE, layout(variant), 10, driver_kind=kind)
            torch.testing.assert_close(windows.scenarios.path, expected)


@pytest.mark.parametrize(
    ("driver", "kind", "message"),
    [
        (DRIVER.diff().mask(DAYS[7] == DAYS), "changes", "lacks its changes on 2021-01-12"),
        (100 * np.exp(DRIVER).pct_change(), "returns", "Divide percentages by 100"),
        (DRIVER, "prices", "`driver_kind` must be one of"),
    ],
)
def test_driver_of_returns_raises_on_invalid_values(driver, kind, message):
    with pytest.raises(ValueError, match=message):
        ccnn.panel_windows(WIDE, driver, 10, driver_kind=kind)


def test_ensemble_approaches_the_true_likelihood_of_correlated_student_noise():
    generator = np.random.default_rng(0)
    changes = pd.Series(generator.normal(size=200))
    noise_law = stats.multivariate_t(shape=[[1, 0.7], [0.7, 1]], df=4, seed=generator)
    noise = noise_law.rvs((200, 20))
    index = pd.MultiIndex.from_product([range(200), range(20)])
    states = changes.to_numpy()[:, None, None] * [1, -2] + noise
    panel = pd.DataFrame(states.reshape(-1, 2), index, ["x", "y"])
    windows = ccnn.panel_windows(panel, changes, value=["x", "y"], driver_kind="changes")
    past, future = windows.split(149)
    net = fit_ensemble(past, ccnn.networks.Recipe(depth=1, legendre=0, pairs=0), 0, None)
    best = noise_law.logpdf(noise[150:]).mean()
    gaussian = stats.multivariate_normal(cov=2 * noise_law.shape).logpdf(noise[150:]).mean()
    assert best - ccnn.validate(net, future).log_likelihood < (best - gaussian) / 3
