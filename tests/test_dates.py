"""A column of dates has one format: it gives the windows of real timestamps, or an error."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_panels import assert_windows_equal, shuffle_rows

import ccnn

DAYS = pd.bdate_range("2020-01-02", periods=70)
MONTHS = pd.date_range("2018-01-01", periods=30, freq="MS")
NEW_YORK = "America/New_York"


def make_tables(dates):
    random = np.random.default_rng(0)
    panel = pd.DataFrame(random.normal(size=(len(dates), 3)).round(3), dates, list("abc"))
    return panel, pd.Series(random.normal(size=len(dates)).cumsum().round(3), dates, name="market")


def make_windows(panel_dates, driver_dates=None, **options):
    """Windows of one step, from shuffled tables whose values depend only on the row count."""
    panel, _ = make_tables(panel_dates)
    _, driver = make_tables(panel_dates if driver_dates is None else driver_dates)
    return ccnn.panel_windows(shuffle_rows(panel), shuffle_rows(driver), 1, **options)


def assert_same_windows(actual, expected):
    assert_windows_equal(actual, expected)
    assert list(actual.starts) == list(expected.starts) and list(actual.ends) == list(expected.ends)


def round_trip_csv(table):
    return pd.read_csv(io.StringIO(table.to_csv()), index_col=0)


@pytest.mark.parametrize(
    "date_format",
    [
        "%a %d/%m/%Y",
        "%H:%M %d/%m/%Y",
        "%d %m %Y",
        "%d%m%Y",
        "%m%d%Y",
        "%d_%m_%Y",
        "%I:%M %p, %d.%m.%Y",
        "%A, %B %d, %Y",
        "%d%b%Y",
        "%m/%d/%y %H:%M",
        "%Y年%m月%d日",
    ],
)
def test_the_only_format_that_fits_is_inferred(date_format):
    assert_same_windows(make_windows(DAYS.strftime(date_format)), make_windows(DAYS))


@pytest.mark.parametrize("dtype", [int, float, "Int64", object, "category"])
@pytest.mark.parametrize("date_format", ["%d%m%Y", "%m%d%Y", "%Y%m%d"])
def test_integer_dates_are_dates(date_format, dtype):
    numbers = DAYS.strftime(date_format).astype(int).astype(dtype)
    assert_same_windows(make_windows(numbers), make_windows(DAYS))


@pytest.mark.parametrize(
    ("dates", "date_format", "dtype"),
    [
        (MONTHS, "%b-%y", str),
        (MONTHS, "%m/%y", str),
        (MONTHS, "%m%Y", int),
        (MONTHS, "%m%y", str),
        (MONTHS, "%d/%m/%Y", str),
        (DAYS, "%y-%m-%d", str),
        (MONTHS, "%y-%b-%d", str),
        (DAYS, "%d-%b-%y", str),
        (DAYS, "%d/%m/%y", str),
        (DAYS, "%y%m%d", str),
        (DAYS, "%d%m%y", int),
        (pd.date_range("1963-01-31", periods=120, freq="ME"), "%m/%d/%y", str),
        (pd.date_range("1926-12-31", periods=95, freq="YE"), "%m/%d/%y", str),
        (pd.date_range("2020-01-06", periods=9, freq="W-MON"), "%G-W%V-%u", str),
    ],
)
def test_ambiguous_dates_require_date_format(dates, date_format, dtype):
    values = dates.strftime(date_format).astype(dtype)
    with pytest.raises(ValueError, match="date_format="):
        make_windows(values)
    expected = make_windows(dates)
    assert_windows_equal(make_windows(values, date_format=date_format), expected)
    assert_same_windows(make_windows(values, dates, date_format=date_format), expected)


@settings(max_examples=60)
@given(
    start=st.dates(pd.Timestamp("1955-01-01").date(), pd.Timestamp("2020-01-01").date()),
    frequency=st.sampled_from(["D", "B", "W", "MS", "ME", "QE"]),
    row_count=st.integers(2, 25),
    order=st.sampled_from(["{d}{s}{m}{s}{y}", "{m}{s}{d}{s}{y}", "{y}{s}{m}{s}{d}"]),
    separator=st.sampled_from(["/", "-", ".", " ", ""]),
    month=st.sampled_from(["%m", "%m", "%b", "%B"]),
    year=st.sampled_from(["%Y", "%y"]),
    template=st.sampled_from(["{}", "%a {}", "%H:%M {}", "{} %I:%M:%S %p"]),
)
def test_no_format_is_misread(start, frequency, row_count, order, separator, month, year, template):
    dates = pd.date_range(start, periods=row_count, freq=frequency)
    date_format = template.format(order.format(d="%d", m=month, y=year, s=separator))
    text, expected = dates.strftime(date_format), make_windows(dates)
    try:
        actual = make_windows(text)
    except ValueError as error:
        assert "date_format=" in str(error)
        actual = make_windows(text, date_format=date_format)
    assert_same_windows(actual, expected)


def test_weekday_names_resolve_day_and_month():
    assert_same_windows(make_windows(DAYS[:5].strftime("%a %d/%m/%Y")), make_windows(DAYS[:5]))


def test_ordinals_and_irregular_whitespace_are_parsed():
    text = ["Sept 1st,  2020", " Sept 2nd, 2020", "Sept\xa03rd, 2020 "]
    assert_same_windows(make_windows(text), make_windows(pd.date_range("2020-09-01", periods=3)))


def test_panel_and_driver_may_have_different_formats():
    dates, formats = DAYS[:5], ("%d/%m/%Y", "%m/%d/%Y")
    expected, text = make_windows(dates), [dates.strftime(each) for each in formats]
    assert_same_windows(make_windows(*text, date_format=formats), expected)
    for driver_dates in (dates.astype(str), dates.date):
        assert_same_windows(make_windows(text[0], driver_dates, date_format=formats[0]), expected)
    named = dates.strftime("%d %b %Y")
    assert_same_windows(make_windows(text[0], named, date_format=(formats[0], None)), expected)
    with pytest.raises(ValueError, match=r"`driver`.*\(panel_format, driver_format\)"):
        make_windows(text[0], named, date_format=formats[0])


@pytest.mark.parametrize(
    ("values", "date_format", "message"),
    [
        (["13/01/2020", "01/14/2020", "15/01/2020"], None, "read: 01/14/2020.*one format"),
        (["2020-01-02", "2020-01-03", "today"], None, "read: today"),
        (["13/01/2020", "14/01/2020", "now"], "%d/%m/%Y", "read: now"),
        ([13012020, 14012020, 31022020], None, "read: 31022020"),
        ([11.2019, 12.2019, 1.202], None, "decimal numbers.*dtype=str"),
        (["2020Q1", "2020Q2", "Total"], None, "read: Total"),
        (["2020-W01", "2020-W02"], None, "No known format"),
        (["13/1/2020 9:00-9:30:00", "14/1/2020 9:00-9:30:00"], None, "No known format"),
        (["1/13", "1/14", "2/1"], None, "no year"),
        (["2020-01-02 10:00Z", "2020-01-02 11:00"], None, "11:00 have no UTC offset"),
        (["13/01", "14/01"], "%d/%m", "with a year"),
        (["13/01/2020", "14/01/2020"], "mixed", "with a year"),
        (["13/01/2020", "14/01/2020"], "%Q/%m/%Y", "`date_format`"),
        (["13/01/2020", "14/01/2020"], "%d/%d/%Y", "`date_format`"),
        (["13/01/2020", "14/01/2020"], ("%d/%m/%Y",), "panel_format, driver_format"),
    ],
)
def test_invalid_dates_and_formats_are_named(values, date_format, message):
    with pytest.raises(ValueError, match=message):
        make_windows(values, **({"date_format": date_format} if date_format else {}))


@pytest.mark.parametrize("start", [0, 1990, 43831, 100_000, 1_700_000_000])
@pytest.mark.parametrize("dtype", [int, str])
def test_plain_numbers_keep_their_order(start, dtype):
    numbers = pd.Index(start + np.arange(30)).astype(dtype)
    assert_windows_equal(make_windows(numbers), make_windows(np.arange(30)))


def test_numbers_that_look_like_dates_can_be_declared_numeric():
    numbers = np.arange(12_000, 12_030)
    with pytest.raises(ValueError, match="date_format='numeric'"):
        make_windows(numbers)
    before, _ = make_windows(numbers, date_format="numeric").split(12_010)
    assert list(before.ends) == list(numbers[1:11])
    with pytest.raises(ValueError, match="both have dates, or both have numbers"):
        make_windows(np.arange(70), DAYS)


def test_split_parses_its_dates_like_a_column():
    windows = make_windows(DAYS)
    with pytest.raises(ValueError, match=r"`at`.*date_format='%d/%m/%Y'"):
        windows.split("03/02/2020")
    assert windows.split("03/02/2020", date_format="%d/%m/%Y")[0].ends[-1] == DAYS[22]
    for cut in ("3 Feb 2020", 20200203, DAYS[22].date(), DAYS[22].to_datetime64()):
        assert windows.split(cut)[0].ends[-1] == DAYS[22]
    assert windows.split("2020-02")[1].starts[0] == DAYS[22]
    with pytest.raises(TypeError, match="must be a date"):
        windows.split(None)


@pytest.mark.parametrize("zoned_table", [0, 1])
@pytest.mark.parametrize("start", ["2020-01-02", "2020-10-31"])
def test_naive_times_are_not_paired_with_zoned_times(start, zoned_table):
    hours = pd.date_range(start, periods=72, freq="h", tz="UTC")
    dates = [hours.tz_localize(None)] * 2
    dates[zoned_table] = hours.tz_convert(NEW_YORK)
    name = ("driver", "panel")[zoned_table]
    with pytest.raises(ValueError, match=f"time zone of `{name}` is ambiguous"):
        make_windows(dates[0][10:20], dates[1])


@pytest.mark.parametrize("zone", [NEW_YORK, "Australia/Adelaide", "Europe/London", "Asia/Tokyo"])
@pytest.mark.parametrize("frequency", ["D", "11h"])
def test_utc_offsets_survive_a_csv_file(zone, frequency):
    dates = pd.date_range("2020-03-01", "2020-11-10", freq=frequency, tz=zone)
    panel, driver = make_tables(dates)
    expected = ccnn.panel_windows(panel, driver, 1)
    drivers = [round_trip_csv(driver), driver.tz_convert("UTC")]
    for other in drivers + ([driver.tz_localize(None)] if frequency == "D" else []):
        actual = ccnn.panel_windows(round_trip_csv(panel), other, 1)
        assert_same_windows(actual, expected)
    assert_same_windows(actual.split("2020-06-01")[0], expected.split("2020-06-01")[0])


@pytest.mark.parametrize("date_format", ["%d/%m/%Y %H:%M %z", "%a %b %d %H:%M:%S %z %Y"])
def test_the_repeated_autumn_hour_keeps_its_order(date_format):
    hours = pd.date_range("2020-10-31", periods=48, freq="h", tz=NEW_YORK)
    for options in ({}, {"date_format": date_format}):
        actual = make_windows(hours.strftime(date_format), hours.tz_convert("UTC"), **options)
        assert_same_windows(actual, make_windows(hours))


def test_offsets_of_no_single_zone_give_utc():
    hours = pd.date_range("2020-01-02", periods=4, freq="h", tz="UTC")
    stamps = [hour.tz_convert(zone) for hour, zone in zip(hours, [NEW_YORK, "Asia/Tokyo"] * 2)]
    assert_same_windows(make_windows(pd.Index(stamps, object), hours), make_windows(hours))


def test_split_rejects_an_ambiguous_time_zone():
    hours = pd.date_range("2020-10-31", periods=48, freq="h", tz=NEW_YORK)
    with pytest.raises(ValueError, match="time zone of `windows` is ambiguous"):
        make_windows(hours.tz_convert(None)).split(hours[20])
    with pytest.raises(ValueError, match="occurs twice"):
        make_windows(hours).split("2020-11-01 01:00")
    assert make_windows(hours).split("2020-11-01 01:00-05:00")[0].ends[-1] == hours[26]
    assert make_windows(DAYS).split(DAYS[9].tz_localize(NEW_YORK))[0].ends[-1] == DAYS[9]


@pytest.mark.parametrize(
    ("frequency", "period_format"),
    [("Q", "%YQ%q"), ("Q", "Q%q %Y"), ("Q", "%Y-Q%q"), ("M", "%Y-%m"), ("M", "%b %Y"), ("Y", "%Y")],
)
def test_periods_as_text_are_periods(frequency, period_format):
    periods = pd.period_range("2024-01-01", periods=9, freq=frequency)
    text, expected = periods.strftime(period_format), make_windows(periods)
    for dates in ((text, periods), (periods, text), (text, text)):
        assert_same_windows(make_windows(*dates), expected)
    for cut in (text[4], periods[4]):
        assert [len(part) for part in make_windows(text).split(cut)] == [4, 4]
    for timestamps in (periods.start_time, periods.end_time.normalize()):
        assert_windows_equal(make_windows(text, timestamps), expected)
        assert_windows_equal(make_windows(timestamps, text), expected)


def test_a_quarter_as_text_and_as_a_period_is_one_date():
    with pytest.raises(ValueError, match="duplicate keys: 2024Q1"):
        make_windows(pd.Index(["2024Q1", pd.Period("2024Q1"), "2024Q2"]))
    windows = make_windows(DAYS)
    assert_same_windows(windows.split("2020Q1")[0], windows.split(pd.Period("2020Q1"))[0])


def test_a_period_takes_the_last_driver_observation_inside_it():
    _, driver = make_tables(pd.bdate_range("2023-01-01", "2024-06-30"))
    quarter_ends = driver.resample("BQE").last()
    panel, _ = make_tables(quarter_ends.index)
    actual = ccnn.panel_windows(panel.to_period("Q"), driver)
    assert_same_windows(actual, ccnn.panel_windows(panel, driver))
    assert actual.scenarios.path[:, -1, 0].tolist() == list(quarter_ends.diff().dropna())
    with pytest.raises(ValueError, match="no value on these dates of `panel`: 2024Q2"):
        ccnn.panel_windows(panel.to_period("Q"), driver[:"2024-06-20"])
    with pytest.raises(ValueError, match="no value on these dates of `panel`: 2018-01-15"):
        make_windows(MONTHS + pd.Timedelta("14D"), MONTHS.to_period("M"))


def test_each_distinct_date_is_parsed_once_per_format(monkeypatch):
    parsed_counts, to_datetime = [], pd.to_datetime

    def count_and_parse(values, **options):
        parsed_counts[-1] += len(values)
        return to_datetime(values, **options)

    monkeypatch.setattr(pd, "to_datetime", count_and_parse)
    for unit_count in (2, 200):
        parsed_counts.append(0)
        index = pd.MultiIndex.from_product([DAYS.strftime("%d/%m/%Y"), range(unit_count)])
        ccnn.panel_windows(pd.Series(1.0, index), make_tables(DAYS)[1])
    assert 0 < parsed_counts[0] == parsed_counts[1]
