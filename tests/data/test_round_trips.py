"""However a frame is saved, it gives the frame's own features: in the fit, and later one row at a time."""

import datetime as dt
from dataclasses import replace
from decimal import Decimal
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from torchmtl.data.schema import Schema
from torchmtl.data.tables import parse
from torchmtl.data.tables.header import read_table
from torchmtl.data.tables.record import Conventions

ROWS = 30
WORDS = ["smog", "clear", "sky,", "again", '"rain"', "雾霾", "très", "cold;", "wind"]


def random_frame(seed):
    rng = np.random.default_rng(seed)
    stamps = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 5 * 10**7, ROWS), "s")
    frame = pd.DataFrame(
        {
            "real": rng.normal(0, 10.0 ** rng.integers(-3, 6), ROWS).round(6),
            "three places": rng.uniform(1, 900, ROWS).round(3),
            "count": pd.array(rng.integers(1000, 900_000, ROWS), "Int64"),
            "price": [Decimal(int(cents)) / 100 for cents in rng.integers(1, 10**6, ROWS)],
            "open": pd.array(rng.random(ROWS) < 0.5, "boolean"),
            "day": stamps.date,
            "stamp": stamps,
            "fine stamp": stamps + pd.to_timedelta(rng.integers(0, 1000, ROWS), "ms"),
            "instant": stamps.tz_localize("UTC").tz_convert(rng.choice(["Europe/Paris", "America/St_Johns", "UTC"])),
            "period": stamps.to_period(rng.choice(["M", "Q", "W", "D"])),
            "clock": stamps.time,
            "wait": pd.to_timedelta(rng.integers(-(10**5), 10**6, ROWS), "s").as_unit(rng.choice(["s", "ms", "ns"])),
            "wind": rng.choice(["Nord", "Süd", "a, b", "北"], ROWS),
            "grade": pd.Categorical(rng.choice(["low", "high", "None"], ROWS)),
            "note": [" ".join(rng.choice(WORDS, 6)) for _ in range(ROWS)],
        }
    )
    return frame.mask(rng.random(frame.shape) < 0.1)


def csv(frame, path, separator=",", marks=".", day="%Y-%m-%d", clock="%H:%M:%S", encoding="utf-8", empty=""):
    def number(value):
        return f"{value:{',' * (len(marks) > 1)}}".translate(str.maketrans(".,"[: len(marks)], marks))

    forms = dict.fromkeys(["real", "three places", "count", "price"], number)
    forms |= {"day": f"{{:{day}}}".format, "stamp": f"{{:{day} {clock}}}".format, "clock": f"{{:{clock}}}".format}
    text = {name: frame[name].astype(object).map(form, na_action="ignore") for name, form in forms.items()}
    frame.assign(**text).to_csv(path, sep=separator, index=False, encoding=encoding, na_rep=empty)


def without_periods(frame):
    return frame.assign(period=frame["period"].dt.to_timestamp())


def workbook(frame, path):
    """Excel has no time zones, and pandas would write a duration as a bare number."""
    from openpyxl import Workbook

    cells = without_periods(frame).assign(instant=frame["instant"].map(pd.Timestamp.isoformat, na_action="ignore"))
    book = Workbook()
    for row in [list(cells), *cells.astype(object).where(cells.notna(), None).itertuples(index=False)]:
        book.active.append([bool(cell) if isinstance(cell, np.bool_) else cell for cell in row])
    book.save(path)


def as_polars(frame):
    return pl.from_arrow(pa.Table.from_pandas(without_periods(frame), preserve_index=False))


WRITERS = {
    "pandas.csv": partial(pd.DataFrame.to_csv, index=False),
    "polars.csv": lambda frame, path: as_polars(frame).with_columns(pl.col("wait").dt.to_string()).write_csv(path),
    "american.csv": partial(csv, marks=".,", day="%m/%d/%Y", clock="%I:%M:%S %p", empty="N/A"),
    "british.csv": partial(csv, day="%d/%m/%Y", encoding="utf-8-sig", empty="NA"),
    "german.csv": partial(csv, separator=";", marks=",.", day="%d.%m.%Y", empty="-"),
    "french.tsv": partial(csv, separator="\t", marks=",\u202f", day="%d/%m/%Y", encoding="utf-16"),
    "swiss.csv": partial(csv, separator=";", marks=".'", day="%d %b %Y"),
    "book.xlsx": workbook,
    "pandas.parquet": pd.DataFrame.to_parquet,
    "polars.parquet": lambda frame, path: as_polars(frame).write_parquet(path),
}


def saved(frame, name, folder):
    WRITERS[name](frame, folder / name)
    return read_table(folder / name, expect=list(frame))


def fitted(table):
    parsed = parse.infer([table], dict.fromkeys(table.cells, "feature"), Conventions(), keep_all=False)
    return Schema.infer(parsed), parsed


def features(schema, X):
    dense, sparse = schema.encode(X)
    return np.c_[dense, sparse.toarray()]


def one_row(schema, table, row):
    return features(schema, parse.read([replace(table, cells=table.cells.iloc[[row]])], schema.record, Conventions()))


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", WRITERS)
def test_a_file_gives_the_features_of_its_frame(name, seed, tmp_path):
    frame = random_frame(seed)
    expected, table = features(own := Schema.infer(frame), frame), saved(frame, name, tmp_path)
    schema, parsed = fitted(table)
    assert schema.names == own.names
    assert_same(features(schema, parsed), expected)
    for row in range(seed, ROWS, 3):
        assert_same(one_row(schema, table, row), expected[[row]])
        assert_same(features(schema, frame.iloc[[row]]), expected[[row]])


@pytest.mark.parametrize("first", WRITERS)
def test_files_saved_differently_are_read_right_or_refused(first, tmp_path):
    frame = random_frame(3)
    expected, (schema, _) = features(Schema.infer(frame), frame), fitted(saved(frame, first, tmp_path))
    for second in WRITERS:
        table = saved(frame, second, tmp_path)
        assert_same(features(schema, parse.read([table], schema.record, Conventions())), expected)
        for row in range(0, ROWS, 6):
            try:
                found = one_row(schema, table, row)
            except ValueError as error:
                assert "may have the day or the month first" in str(error)
            else:
                # Nothing in one row tells these two apart, so the fit's order holds.
                if {first, second} != {"american.csv", "british.csv"}:
                    assert_same(found, expected[[row]])


@pytest.mark.parametrize(
    "convert",
    [
        as_polars,
        lambda frame: as_polars(frame).to_arrow(),
        lambda frame: as_polars(frame).to_pandas(use_pyarrow_extension_array=True),
        lambda frame: frame.astype(object),
        lambda frame: frame.convert_dtypes(),
    ],
)
def test_every_library_gives_the_same_features(convert):
    frame = random_frame(4)
    schema = Schema.infer(frame)
    assert_same(features(Schema.infer(convert(frame)), convert(frame)), features(schema, frame))
    assert_same(features(schema, convert(frame[3:4])), features(schema, frame)[3:4])


def test_typed_cells_have_the_values_that_they_state(tmp_path):
    frame = pd.DataFrame(
        {
            "x": [1.234],
            "dose": ["1,5"],
            "wait": pd.to_timedelta([6], "h").as_unit("ns"),
            "at": [pd.Timestamp("1970-01-02 08:00:00.864", tz="Asia/Shanghai")],
            "quarter": [pd.Period("1970Q2")],
            "clock": [dt.time(6)],
            "zone": pd.Categorical([7]),
        }
    )
    frame.set_index("at").to_parquet(tmp_path / "t.parquet")
    schema, parsed = fitted(read_table(tmp_path / "t.parquet"))
    found = dict(zip(schema.names, schema.encode(parsed).dense[0].tolist(), strict=True))
    assert found == {"x": 1.234, "dose": 1.5, "wait": 21600, "at": 1.00001, "quarter": 90, "clock": 0.25, "zone=7": 1}
