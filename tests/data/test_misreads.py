"""Columns that could be misread in silence. Each is read right, or refused with its row, its column and a remedy."""

import datetime as dt
import pickle

import numpy as np
import pandas as pd
import pytest
from babel.dates import format_date

from torchmtl.data.labels import Labels
from torchmtl.data.schema import Schema
from torchmtl.data.tables import parse
from torchmtl.data.tables.cells import Table
from torchmtl.data.tables.record import Conventions

RNG = np.random.default_rng(0)
SIZES = RNG.lognormal(2, 1, 60)
DAYS = pd.date_range("2023-01-01", periods=60, freq="11D")


def values(fitted, new=None):
    fitted = pd.DataFrame({"c": fitted})
    return Schema.infer(fitted).encode(fitted if new is None else pd.DataFrame({"c": new})).dense.numpy()


def days(dates):
    return (pd.DatetimeIndex(dates) - pd.Timestamp(0)) / pd.Timedelta(1, "D")


def from_files(fitted, new, separators=",,", **stated):
    first, second = (Table("t", pd.DataFrame({"c": c}), s) for c, s in zip((fitted, new), separators, strict=True))
    record = parse.infer([first], {"c": "feature"}, Conventions(**stated), keep_all=True).record
    return parse.read([second], record, Conventions()).frame["c"].tolist()


@pytest.mark.parametrize(
    ("fitted", "new", "expected"),
    [
        (["0,5", "2.000,5"], ["1.234"], 1234),
        (["0,5", "2.000,5"], ["1,234"], 1.234),
        (["0.5", "2,000.5"], ["1,234"], 1234),
        (["0,5", "2.000,5"], ["1.25"], 1.25),
        ([1000, 9000], ["1.234"], 1234),
        ([0.5, 9.0], ["1,234"], 1.234),
        (["0,5", "2.000,5"], [1.234], 1.234),
        (["25/12/2023", "01/01/2023"], ["05/03/2023"], days(["2023-03-05"])[0]),
        (["12/25/2023", "01/01/2023"], ["05/03/2023"], days(["2023-05-03"])[0]),
        (["12/25/2023", "01/01/2023"], ["05.03.2023"], days(["2023-03-05"])[0]),
        (["12/25/2023", "01/01/2023"], ["25/03/2023"], days(["2023-03-25"])[0]),
        (DAYS, [20230305], days(["2023-03-05"])[0]),
        (DAYS, [44990.5], days(["2023-03-05 12:00"])[0]),
        (DAYS.to_period("Y"), [2023], days(["2023-01-01"])[0]),
        (pd.to_timedelta([1, 2], "h"), ["36:00:00"], 129600),
        ([True, False], ["No"], 0),
    ],
)
def test_later_rows_are_read_by_the_record(fitted, new, expected):
    assert values(fitted, new)[0, 0] == expected


@pytest.mark.parametrize(
    ("fitted", "new", "message"),
    [
        ([0, 9000], ["1,234"], "decimal mark or a thousands"),
        (["1.000,5", "9.000,5"], ["1,234"], "decimal mark or a thousands"),
        (DAYS, ["05/03/2023"], "day or the month first"),
        (["25.12.2023", "01.01.2023"], ["05/03/2023"], "day or the month first"),
        (DAYS, [19421], "not a date"),
        (SIZES, [-9999], r"code for a missing value.*replace\(-9999,"),
        (SIZES, np.float32([-999.9]), r"replace\(-999.9,"),
        (SIZES, ["99999"], "code for a missing value"),
        (SIZES, ["no"], "not a number"),
        (SIZES, pd.to_timedelta([1], "h"), "not a number"),
        (SIZES, [1j], "not a number"),
        (SIZES, DAYS[:1], "not a number"),
        (pd.to_timedelta([1, 2], "h"), [0.25], "not a duration"),
        (DAYS, ["2023-03-05T12:00+01:00"], "has a time zone or offset, but the fitted times have none"),
        (DAYS, DAYS[:1].tz_localize("UTC"), "has a time zone"),
        (["2023-03-05T12:00+01:00"], DAYS[:1], "has no time zone"),
        (DAYS.tz_localize("Europe/Paris"), ["2023-10-29 02:30"], "change of the clocks"),
        (pd.Categorical(["01", "1"]), ["001"], "could be any of '01', '1'"),
        (pd.Categorical([1, 1000]), ["1,000"], "could be any of"),
    ],
)
def test_later_rows_get_the_same_checks(fitted, new, message):
    with pytest.raises(ValueError, match=f"X, row 0, column 'c': .*{message}") as error:
        values(fitted, new)
    assert "--" not in str(error.value) and str(pickle.loads(pickle.dumps(error.value))) == str(error.value)


def test_the_record_is_not_trusted_for_a_file_saved_otherwise():
    assert from_files(["25/12/2023"], ["05/03/2023"], ";;") == days(["2023-03-05"]).tolist()
    with pytest.raises(ValueError, match="day or the month first"):
        from_files(["25/12/2023"], ["05/03/2023"], ";,")
    with pytest.raises(ValueError, match="decimal mark"):
        from_files(["0.5", "2000"], ["1,234"], ",;")


def test_codes_for_missing_values():
    assert np.isnan(from_files(["1", "2", "-99"], [-99.0], missing=["-99"])).all()
    assert from_files(["1", "2", "-9999"], ["-9999"], missing=[""]) == [-9999]
    assert values([-5000.0, 0, -9999], [-9999]) == -9999
    with pytest.raises(ValueError, match="row 60, column 'c': -9999.0 looks like a code"):
        values([*SIZES, -9999])


def test_an_instant_is_the_same_however_it_is_given():
    instants = pd.date_range("2024-03-30", periods=60, freq="h", tz="Europe/Paris")
    forms = [instants, instants.tz_convert("Asia/Tokyo"), instants.astype(str), instants.to_pydatetime()]
    forms += [instants.tz_convert("UTC").strftime(form) for form in ("%Y-%m-%dT%H:%M:%SZ", "%d %b %Y %H:%M GMT")]
    forms += [[stamp.tz_convert(dt.timezone(dt.timedelta(hours=at % 3))) for at, stamp in enumerate(instants)]]
    for fitted in forms:
        for new in forms:
            np.testing.assert_array_equal(values(fitted, new)[:, 0], days(instants.tz_convert(None)))
    np.testing.assert_array_equal(values(instants, instants.tz_localize(None)), values(instants))


@pytest.mark.parametrize("other", ["2024-01-02 10:00+01:00", pd.Timestamp("2024-01-02", tz="UTC")])
def test_local_times_among_offsets_are_refused(other):
    with pytest.raises(ValueError, match="row 1, column 'c'.*time zone or offset"):
        values([pd.Timestamp("2024-01-01"), other])
    with pytest.raises(ValueError, match="row 1, column 'c'.*time zone or offset"):
        values([other, "2024-01-01 10:00"])


@pytest.mark.parametrize(
    ("levels", "new"),
    [
        (["01", "02"], [1, 2]),
        ([1, 2], ["01", "2.0"]),
        (["1.0", "2.0"], [1, 2.0]),
        ([0.5, 1500], ["0,50", "1.500"]),
        (["Köln", "Paris"], ["KO\u0308LN", " paris "]),
        (["A", "a"], ["A", "a"]),
        (["01", "1"], ["01", 1]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["AN", "NA"], ["an", "NA"]),
        (np.float32([1.1, 2.2]), [1.1, "2,2"]),
        ([False, True], ["FALSE", 1]),
        (DAYS[:2], ["2023-01-01", dt.date(2023, 1, 12)]),
        ([2**60, 2**60 + 1], [str(2**60), str(2**60 + 1)]),
    ],
)
def test_labels_match_however_they_are_typed(levels, new):
    np.testing.assert_array_equal(values(pd.Categorical(levels), new), np.eye(2))
    assert Labels(levels).encode(new, 2).tolist() == [0, 1]


def test_one_label_typed_in_several_ways_is_one():
    assert Labels.infer([101, "101", 101.0, "101.0", "7", np.int64(7)]).names == [7, 101]
    assert Schema.infer(pd.DataFrame({"c": pd.Categorical([1, "1", "1.0", "01"])})).names == ["c=01", "c=1"]


@pytest.mark.parametrize(
    "form",
    [
        *["EUR {:.2f}", "R$ {:.2f}", "₹{:.0f}", "{:.2f} zł", "CHF {:.0f}", "Rs. {:.0f}", "kr {:.0f}", "({:.2f} €)"],
        *["US${:,.2f}", "{:.1f}%", "{:.1f} µg/m³", "{:.0f} sq ft", "pH {:.1f}", "<{:.1f}", "{:.1f} ± 0.2", "{:.0f}k"],
        *["{:.0f}h 30min", "{:.1f}*", "R{:.2f}", "{:.0f}元", "approx. {:.0f}", "{:.1f} miles per hour", "{:.1e} Pa"],
        *["'{:.1f}", "{:.1f} x10^3", "{:.1f}/100", "лв {:.0f}", "{:.0f} 1/2"],
    ],
)
def test_marked_numbers_never_become_words(form):
    with pytest.raises(ValueError, match=r"row 0, column 'c'.*is not a number.*astype"):
        values([form.format(size) for size in SIZES])


@pytest.mark.parametrize("mark", ["<0.5", "ND", "< LOD", "below detection limit"])
@pytest.mark.parametrize("detects", [4, 20, 55])
@pytest.mark.parametrize("typed", [False, True])
def test_non_detects_never_make_words(mark, detects, typed):
    column = [round(size, 2) if typed else f"{size:.2f}" for size in SIZES[:detects]] + [mark] * (60 - detects)
    with pytest.raises(ValueError, match=f"row {detects}, column 'c': '{mark}' is not a number"):
        values(column)


@pytest.mark.parametrize("few", [["$9", "$19"], ["EUR 9.99", "EUR 19.99"], ["9,99 zł"], ["ND"] * 5 + ["1", "2", "3"]])
def test_a_few_prices_or_counts_never_become_words(few):
    with pytest.raises(ValueError, match="is not a number"):
        values(few * 30)


@pytest.mark.parametrize(
    "form", ["site {}", "S{:03}", "{0}-{0}5", "E{}.9x", "A{0}-B{0}", "Golf 20{:02}", "#{}", "10.0.0.{}", "1.{}.2"]
)
def test_numbered_labels_stay_labels(form):
    assert values([form.format(at % 20) for at in range(60)]).shape == (60, 20)


@pytest.mark.parametrize("levels", [["10 mg", "20 mg"], ["<5", "5-10", ">10"], ["control", "control", "control", "1"]])
def test_a_few_sizes_stay_labels(levels):
    assert values(levels * 20).shape[1] == len(set(levels))


@pytest.mark.parametrize(
    "language", ["en", "de", "fr", "es", "it", "pt", "nl", "pl", "ru", "sv", "fi", "tr", "cs", "hu"]
)
@pytest.mark.parametrize("form", ["long", "full", "d-MMM-y", "LLLL y"])
def test_months_in_other_languages(language, form):
    expected = days(DAYS if form != "LLLL y" else DAYS.to_period("M").to_timestamp())
    np.testing.assert_array_equal(values([format_date(day, form, language) for day in DAYS])[:, 0], expected)


@pytest.mark.parametrize(
    "form",
    ["%d Xyz %Y", "%d tháng %m, %Y", "%Y-%m-%d 12:00 CET", "%b %d", "%m/%y", "%c", "%Y%m%dT%H%M%S", "%d.%m.%Y %H.%M"],
)
def test_dates_that_cannot_be_read_are_refused(form):
    with pytest.raises(ValueError, match="row 0, column 'c'"):
        values(DAYS.strftime(form))


@pytest.mark.parametrize("form", ["%d/%m/%y", "%y-%m-%d", "%d-%b-%y", "%b-%y", "%d.%m.%y 10:00"])
def test_two_digit_years_are_not_guessed(form):
    with pytest.raises(ValueError, match="row 0, column 'c'.*Write the years in full"):
        values(DAYS.strftime(form))


def test_two_digit_years_count_from_the_stated_one():
    found = from_files(["25/12/45"], ["01/02/30", "01/02/29"], first_year=1930)
    assert found == days(["1930-02-01", "2029-02-01"]).tolist()


def test_dates_that_a_spreadsheet_half_converted_are_refused():
    with pytest.raises(ValueError, match="row 1, column 'c'.*swapped"):
        values([dt.datetime(2023, 5, 3), "25/03/2023"])


def shops():
    rng = np.random.default_rng(1)
    table = {"shop": np.repeat(["Lyon", "Nice", "Metz"], 8), "item": list("abcd") * 6, "units": rng.integers(5, 50, 24)}
    return pd.DataFrame(table | {"sales": rng.uniform(10, 90, 24).round(2)})


def with_rows(*rows, at=24):
    return pd.concat([shops()[:at], pd.DataFrame(rows, columns=list(shops())), shops()[at:]], ignore_index=True)


SUMS = shops()[["units", "sales"]].sum().tolist()
BY_SHOP = shops().groupby("shop")[["units", "sales"]].sum().reset_index().to_numpy().tolist()


@pytest.mark.parametrize(
    "table",
    [
        with_rows(["Total", "a", *SUMS], ["Source: ERP", None, None, None]),
        with_rows(["TOTAL:", "a", 1, 1], at=0),
        with_rows(["Lyon Total", "a", 1, 1], at=8),
        with_rows(["Zwischensumme", "a", 1, 1], ["Zwischensumme", "a", 1, 1], at=8),
        with_rows(["合计", "a", *SUMS], at=5),
        with_rows(["Average", None, 20, 50]),
        with_rows(["All shops", "a", *SUMS], at=3),
        with_rows([None, None, None, SUMS[1]]),
        with_rows(["France", "a", *SUMS], at=3),
        with_rows(*([shop, "Total", *sums] for shop, *sums in BY_SHOP)),
        with_rows(*([shop, None, *sums] for shop, *sums in BY_SHOP)),
        with_rows(*(["Total", "a", *sums] for _, *sums in BY_SHOP), ["Total", "a", *SUMS]).astype({"shop": "category"}),
    ],
)
def test_totals_are_never_data(table):
    with pytest.raises(ValueError, match=r"X, row \d+.*Delete"):
        Schema.infer(table)


@pytest.mark.parametrize(
    "table",
    [
        shops().replace("Nice", "Total"),
        shops().replace("Nice", "Average"),
        with_rows(["Total Recall", "a", 20, 50], at=3),
        with_rows(["Total", "a", 20, 50]).astype({"shop": "category"}),
        pd.DataFrame({"dose": 2.0 ** np.arange(24), "size": 2.0 ** np.arange(24)}),
    ],
)
def test_what_only_resembles_a_total_is_data(table):
    assert len(Schema.infer(table).encode(table).dense) == len(table)


def test_an_ambiguous_label_is_named():
    with pytest.raises(ValueError, match=r"^The label '001' could be any of '01', '1'") as error:
        Labels(["01", "1"]).find("001")
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)
