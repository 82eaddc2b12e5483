import io

import numpy as np
import pandas as pd
import pytest

from tests.report.examples import AWKWARD
from torchmtl.report.plots import draw_explanation

pytestmark = pytest.mark.filterwarnings("error")


def test_one_row_steps_from_the_baseline_to_its_sum():
    (axes,) = draw_explanation(pd.DataFrame({"baseline": [10.0], "task": 1.0, "rain": -4.0, "wind": 2.0})).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["baseline", "rain", "wind", "task", "prediction"]
    assert [(bar.get_x(), bar.get_width()) for bar in axes.patches] == [(10, -4), (6, 2), (8, 1)]
    assert [text.get_text() for text in axes.texts] == ["10.00", "-4.000", "+2.000", "+1.000", "9.000"]


@pytest.mark.parametrize("rows", [1, 5, 3000])
def test_hundreds_of_columns_with_any_names_are_summed_but_for_the_largest(rows):
    values = np.random.default_rng(0).normal(size=(rows, 308)) * np.r_[np.ones(301), np.full(7, 1e4)]
    figure = draw_explanation(pd.DataFrame(values, columns=["baseline", *range(300), *AWKWARD]))
    names = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert r"$\oops{$" in names and "(295 other columns)" in names and len(names) <= 15
    figure.savefig(io.BytesIO())


def test_another_frame_is_refused():
    for wrong in (pd.DataFrame({"a": [1]}), pd.DataFrame({"baseline": []}), pd.Series({"baseline": 1.0})):
        with pytest.raises(ValueError, match="from explain"):
            draw_explanation(wrong)
