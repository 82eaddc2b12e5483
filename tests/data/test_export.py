import csv

import pandas as pd
import pytest

from torchmtl.data.tables.export import write_csv


def test_text_cannot_become_a_formula(tmp_path):
    risky, plain = ["=1+1", "+SUM(A1)", "-2+3", "@x", "\t=1", " =1"], ["-1.5", "+2e-3", "-", "a=b", "x\r=1", "-1,5"]
    write_csv(pd.DataFrame({"=a": pd.Categorical(risky), "b": plain, "c": -1.0}), tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=a", "b", "c"]
    assert rows == [[f"'{a}", b, "-1.0"] for a, b in zip(risky, plain, strict=True)]


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "out.csv.gz"
    write_csv(pd.DataFrame({"a": ["雾"]}), path)
    with pytest.raises(UnicodeError):
        write_csv(pd.DataFrame({"a": ["fine", "\udc80"]}, dtype=object), path)
    assert list(tmp_path.iterdir()) == [path]
    assert pd.read_csv(path)["a"].tolist() == ["雾"]
