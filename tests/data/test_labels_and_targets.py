import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse

from torchmtl.data.labels import Labels
from torchmtl.data.rows import as_vector, observed, take


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor, pd.Series, pd.Categorical, pl.Series, np.float32])
def test_integer_labels_from_any_container(convert):
    task = convert([35, 10, 20, 10])
    labels = Labels.infer(task)
    assert labels.names == [10, 20, 35] and {type(name) for name in labels.names} == {int}
    assert labels.encode(task, 4).tolist() == [2, 0, 1, 0]


def test_text_labels_stay_distinct_and_ordered():
    names = ["01", "1", "NA", "s2", "s10"]
    assert Labels.infer(names[::-1]).names == Labels.infer(np.array(names)).names == names
    assert Labels(names).encode("s2", 3).tolist() == [3, 3, 3]
    assert Labels(names).encode([1], 1).tolist() == [1]


def test_unknown_labels():
    labels = Labels(["Beijing", "Chengdu"])
    assert labels.encode(["Chengdu", "Paris"], 2, unknown="shared").tolist() == [1, 2]
    with pytest.raises(ValueError, match="Did you mean 'Beijing'"):
        labels.encode("Bejing", 1)
    with pytest.raises(ValueError, match="1 task labels but X has 2"):
        labels.encode(["Beijing"], 2)


@pytest.mark.parametrize("task", [["a", None], [1, np.nan], ["a", np.nan], ["a", " "], pd.array(["a", None])])
def test_a_missing_label_names_its_row(task):
    with pytest.raises(ValueError, match="missing at row 1"):
        Labels.infer(task)


def test_observed_rows():
    rows = observed(pd.Series([1, None, 3, 4], dtype="Int64"), [[2], [np.nan], [0], [1]], 4)
    assert (rows.index.tolist(), rows.y.tolist(), rows.weight.tolist(), rows.missing) == ([0, 3], [1, 4], [2, 1], 1)
    assert as_vector(torch.ones(2, 1, requires_grad=True), 2, "y").requires_grad


@pytest.mark.parametrize(
    ("y", "weight", "message"),
    [
        ([1], None, "1 values but X has 2"),
        ([1, "two"], None, "holds 'two'"),
        ([1, np.inf], None, "infinite at row 1"),
        (np.ones((2, 2)), None, "one number per row"),
        ([np.nan, None], None, "No row has a label"),
        ([1, 2], [1, -1], "-1.0 at row 1"),
        ([1, 2], [np.nan, 1], "nan at row 0"),
        ([1, 2], [0, 0], "zero on every"),
    ],
)
def test_bad_labels_and_weights(y, weight, message):
    with pytest.raises(ValueError, match=message):
        observed(y, weight, 2)


@pytest.mark.parametrize(
    "convert", [np.array, torch.tensor, np.ndarray.tolist, pd.DataFrame, pl.DataFrame, sparse.csr_array]
)
def test_take(convert):
    X = np.arange(6.0).reshape(3, 2)
    taken = take(convert(X), torch.tensor([2, 0]))
    assert type(taken) is type(convert(X))
    np.testing.assert_array_equal(taken.toarray() if sparse.issparse(taken) else taken, X[[2, 0]])
