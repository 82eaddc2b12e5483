import gzip
import sys

import numpy as np
import pandas as pd
import pytest

from torchmtl.data.tables import parse
from torchmtl.data.tables.header import read_table
from torchmtl.data.tables.record import Conventions

CLEAN = (
    "site,day,temp,wind\nMünchen,2024-01-31,-1.5,Süd\n01,2024-02-01,1234.25,Ost\n1,2024-02-13,,Süd\nNA,2024-03-02,7,\n"
)
EXPECTED = {
    "site": ["München", "01", "1", "NA"],
    "day": list(pd.to_datetime(["2024-01-31", "2024-02-01", "2024-02-13", "2024-03-02"])),
    "temp": [-1.5, 1234.25, None, 7],
    "wind": ["Süd", "Ost", "Süd", None],
}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def read(*paths, conventions=None, **options):
    tables = [read_table(path, expect=["site", "temp"], **options) for path in paths]
    roles = {"site": "labels"} | dict.fromkeys(["day", "temp", "wind"], "feature")
    parsed = parse.infer(tables, roles, conventions or Conventions(), keep_all=True)
    frame = parsed.frame.assign(day=pd.to_datetime(parsed.frame["day"], unit="D"))
    return {name: [None if pd.isna(cell) else cell for cell in column] for name, column in frame.items()}


def save(folder, content, name="table.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def with_dates(form):
    text = CLEAN
    for day in EXPECTED["day"]:
        text = text.replace(f"{day:%Y-%m-%d}", f'"{day:{form}}"')
    return text


FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234", "1.234"),
    "thousands spaces": EUROPEAN.replace("1234", "1\u00a0234"),
    "thousands commas": CLEAN.replace("1234.25", '"1,234.25"'),
    "accountant's minus": CLEAN.replace("-1.5", "(1.5)"),
    "typographic minus": CLEAN.replace("-1.5", "−1.5"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "separate accents": CLEAN.replace("ü", "u\u0308"),
    "title": "Weather, 2024\n\n" + CLEAN,
    "padded title": "Weather;;;\n;;;\n" + EUROPEAN,
    "group names": "where,when,what,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n1,", "\n\n  \n,,,\n1,") + ",,,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "capitals": CLEAN.replace("site,day,temp", "SITE,Day ,Temp"),
    **{word: CLEAN.replace("13,,", f"13,{word},") for word in ("NA", "n/a", "NULL", "#DIV/0!", "-", "None")},
    **{form: with_dates(form) for form in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d-%b-%Y", "%B %d, %Y")},
    **{form: with_dates(form) for form in ("%Y年%m月%d日", "%Y-%m-%dT01:00:00+01:00", "%m/%d/%Y 12:00 AM")},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_saving_gives_the_same_values(tmp_path, form):
    assert read(save(tmp_path, FORMS[form])) == EXPECTED


def test_other_formats_and_several_files(tmp_path):
    frame = pd.DataFrame(EXPECTED)
    frame.to_parquet(tmp_path / "a [1].parquet")
    with pd.ExcelWriter(tmp_path / "b.xlsx") as book:
        pd.DataFrame({"About": ["notes"]}).to_excel(book, sheet_name="notes")
        frame.to_excel(book, sheet_name="data", startrow=2, startcol=1)
    zipped = save(tmp_path, gzip.compress(EUROPEAN.encode()), "c.CSV.GZ")
    assert read(tmp_path / "a [1].parquet", tmp_path / "b.xlsx", zipped) == {k: 3 * v for k, v in EXPECTED.items()}


def test_two_likely_sheets_need_a_choice(tmp_path):
    with pd.ExcelWriter(tmp_path / "b.xlsx") as book:
        pd.DataFrame(EXPECTED)[:2].to_excel(book, sheet_name="old")
        pd.DataFrame(EXPECTED).to_excel(book, sheet_name="new")
    with pytest.raises(ValueError, match="'old', 'new'.*sheet_name"):
        read(tmp_path / "b.xlsx")
    assert read(tmp_path / "b.xlsx", sheet="new") == EXPECTED


def test_quotation_marks_in_unquoted_tab_separated_text(tmp_path):
    path = save(tmp_path, 'y\ttext\n1\t"well, he said\n2\tno, "never"\n3\tfine\n', "posts.tsv")
    assert read_table(path).column("text").tolist() == ['"well, he said', 'no, "never"', "fine"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (CLEAN.split("\n")[0], "no rows"),
        ("Title\n" + CLEAN.replace(",7,", ",about 7,"), "row 6, column 'temp': 'about 7' is not a number"),
        (CLEAN.replace(",7,", ",inf,"), "row 5.*infinite"),
        (CLEAN.replace(",7,", ',"7,5",'), "row 5.*'7,5' is not a number"),
        (CLEAN.replace(",7,", ",7,5,Ost"), "row 5 has 5 cells"),
        (CLEAN.replace(",7,", ",7"), "row 5 has 3 cells"),
        (CLEAN.replace(",Ost", ',"Ost'), "row 3 has an unmatched quotation mark"),
        (CLEAN + "Total,,1239.75,\n", "row 6, column 'site': 'Total' marks a"),
        (CLEAN.replace("wind", "temp"), "repeats 'temp'"),
        (CLEAN.replace("temp", "tmp"), "no column 'temp'. Did you mean 'tmp'"),
        (CLEAN.replace("02-13", "02-30"), "row 4.*not a valid date"),
        (with_dates("%d/%m/%Y").replace("02/03", "03/22"), "row 5.*another order"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not text"),
    ],
)
def test_a_faulty_file_gets_a_message_that_names_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(save(tmp_path, content))


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.csv.gz"])
def test_damaged_files(tmp_path, name):
    with pytest.raises(ValueError, match=f"{name} cannot be read"):
        read(save(tmp_path, CLEAN, name))


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[xlsx\]"'):
        read(save(tmp_path, CLEAN, "t.xlsx"))


def test_ambiguous_spellings_are_never_guessed(tmp_path):
    path = save(tmp_path, "site;day;temp;wind\na;01/02/2024;1.234;N\nb;03/04/2024;-9999;S\n")
    with pytest.raises(ValueError, match="'01/02/2024' may have the day or the month first.*to_datetime"):
        read(path)
    with pytest.raises(ValueError, match="'1.234' may have a decimal mark.*read_csv"):
        read(path, conventions=Conventions(day_first=True))
    european, american = (read(path, conventions=Conventions(*c, ["-9999"])) for c in ((",", True), (".", False)))
    assert (european["temp"], european["day"][0].month) == ([1234, None], 2)
    assert (american["temp"], american["day"][0].month) == ([1.234, None], 1)


def test_other_columns_settle_the_decimal_mark(tmp_path):
    assert read(save(tmp_path, "site;day;temp;wind\na;1;1.234;0,5\nb;2;2.000;1,5\n"))["temp"] == [1234, 2000]


def test_numbers_with_units_are_not_made_categories(tmp_path):
    rows = "".join(f"a,1,{value:.1f} kg,N\n" for value in np.linspace(1, 9, 20))
    with pytest.raises(ValueError, match="row 2.*'1.0 kg' is not a number"):
        read(save(tmp_path, "site,day,temp,wind\n" + rows))
