"""The School, Jura and movie review data. `folder` and `verify` are as in `load_five_cities`."""

from __future__ import annotations

import io

import numpy as np
import pandas as pd
from scipy.io import loadmat

from torchmtl.data.datasets import catalogue
from torchmtl.data.datasets.fetching import Folder, read_files, require
from torchmtl.data.datasets.rows import TaskRows


def load_school(folder: Folder = None, *, verify: bool = True) -> TaskRows:
    """Exam scores of 15,362 pupils in 139 London schools, with 27 features. The file's constant column is left out."""
    cells = loadmat(io.BytesIO(read_files(catalogue.SCHOOL, folder, verify)["school.mat"]))
    X, y = (np.vstack(cells[name][0]).astype(float) for name in "XY")  # stored as uint8
    sizes = [len(scores) for scores in cells["Y"][0]]
    return TaskRows(X[:, :-1], y[:, 0], np.repeat(np.arange(len(sizes)), sizes))


def load_jura(folder: Folder = None, *, verify: bool = True) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The 259 prediction and 100 validation sites: `Xloc` and `Yloc` in km, and seven metals such as `Cd` in mg/kg."""
    rdata, content = require("rdata"), read_files(catalogue.JURA, folder, verify)["jura.rda"]
    tables = rdata.conversion.convert(rdata.parser.parse_data(content, extension=".rda"))
    known, held_out = (tables[f"{name}.dat"].rename(columns=str) for name in ("prediction", "validation"))
    return known.reset_index(drop=True), held_out.reset_index(drop=True)


def load_movie_reviews(folder: Folder = None, *, verify: bool = True) -> TaskRows:
    """Ratings from 0 to 1 of 5,006 reviews by four critics. `X` is a frame with the one column `text`."""
    files = read_files(catalogue.MOVIE_REVIEWS, folder, verify)
    critics = [name.removeprefix("subj.") for name in files if name.startswith("subj.")]
    texts = [line.decode() for critic in critics for line in files[f"subj.{critic}"].splitlines()]
    ratings = [np.array(files[f"rating.{critic}"].split(), dtype=float) for critic in critics]
    surnames = np.repeat([critic.partition("+")[2] for critic in critics], [len(part) for part in ratings])
    return TaskRows(pd.DataFrame({"text": texts}), np.concatenate(ratings), surnames)
