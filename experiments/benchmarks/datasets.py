"""The suites' public data sets, as numeric rows. `folder` holds copies of the files; None downloads them once."""

from __future__ import annotations

import io
from functools import cache

import numpy as np
import pandas as pd
from scipy.io import loadmat
from sklearn.feature_extraction.text import TfidfVectorizer

from experiments.benchmarks.rows import Rows
from torchmtl.data.datasets import catalogue, load_movie_reviews, load_school
from torchmtl.data.datasets.catalogue import Source
from torchmtl.data.datasets.fetching import Folder, read_files

PARKINSONS = Source(
    "Parkinsons Telemonitoring (Tsanas et al. 2010, CC BY 4.0)",
    "https://archive.ics.uci.edu/ml/machine-learning-databases/parkinsons/telemonitoring/parkinsons_updrs.data",
    {"parkinsons_updrs.data": "f2c7d5025dec4e92e7feae367a5f7ccf58789a10ac6b54bdf15976c599f9dd39"},
)
SARCOS = Source(
    "SARCOS, the test file (Vijayakumar and Schaal)",
    "https://gaussianprocess.org/gpml/data/sarcos_inv_test.mat",
    {"sarcos_inv_test.mat": "161a59b5c3b4f4b404584323f181607b2acbe620eb134dc720760dc3f38f5cec"},
)
CORN = Source(
    "Corn spectra (Cargill, through Eigenvector Research)",
    "https://eigenvector.com/wp-content/uploads/2019/06/corn.mat_.zip",
    {"corn.mat": "e28fd4be274a54ca57b1f2c67ef5a8bf4981f8314bcc73e4c64836fe658c46b5"},
)
CORN_CONTENTS = ("moisture", "oil", "protein", "starch")


@cache
def beijing(folder: Folder) -> Rows:
    """Hourly log PM2.5 at 12 stations, from gases and weather. The last two features are the month and the hour."""
    frame = pd.concat(map(pd.read_csv, _files(catalogue.BEIJING_SITES, folder)))
    logged = ["PM2.5", "SO2", "NO2", "CO", "O3"]
    frame[logged] = np.log1p(frame[logged])
    return _complete_rows(frame, "PM2.5", "station", [*logged[1:], "TEMP", "PRES", "DEWP", "WSPM", "month", "hour"])


@cache
def beijing_dated(folder: Folder) -> Rows:
    """Hourly PM2.5 in µg/m³ at 12 stations, from a frame of gases, weather and a `timestamp`, with missing values."""
    frame = pd.concat(map(pd.read_csv, _files(catalogue.BEIJING_SITES, folder)), ignore_index=True)
    frame = frame.assign(timestamp=pd.to_datetime(frame[["year", "month", "day", "hour"]])).dropna(subset="PM2.5")
    X = frame[["SO2", "NO2", "CO", "O3", "TEMP", "PRES", "DEWP", "WSPM", "timestamp"]]
    return Rows(X, frame["PM2.5"].to_numpy(float), pd.factorize(frame["station"], sort=True)[0])


@cache
def five_cities(folder: Folder) -> Rows:
    """Daily log PM2.5 in five cities, from weather."""
    weather, files = ["DEWP", "HUMI", "PRES", "TEMP", "Iws"], _files(catalogue.FIVE_CITIES, folder)
    hourly = pd.concat(pd.read_csv(file, na_values=[-9999]).assign(city=city) for city, file in enumerate(files))
    daily = hourly.groupby(["city", "year", "month", "day"])[["PM_US Post", *weather]].mean().reset_index()
    daily[["PM_US Post", "Iws"]] = np.log1p(daily[["PM_US Post", "Iws"]])
    return _complete_rows(daily, "PM_US Post", "city", [*weather, "month"])


@cache
def school(folder: Folder) -> Rows:
    """Exam scores in 139 schools."""
    return Rows(*load_school(folder)[:3])


@cache
def parkinsons(folder: Folder) -> Rows:
    """Total UPDRS of 42 patients, from voice measures alone."""
    frame = pd.read_csv(*_files(PARKINSONS, folder))
    return _complete_rows(frame, "total_UPDRS", "subject#", list(frame.columns[6:]))


@cache
def sarcos(folder: Folder) -> Rows:
    """Seven joint torques of a robot arm; each torque is a task."""
    table = loadmat(*_files(SARCOS, folder))["sarcos_inv_test"]
    return Rows(np.tile(table[:, :21], (7, 1)), table[:, 21:].T.ravel(), np.repeat(np.arange(7), len(table)))


@cache
def movies(folder: Folder) -> Rows:
    """Ratings by four critics, from 100,395 sparse tf-idf columns."""
    reviews = load_movie_reviews(folder)
    X = TfidfVectorizer(ngram_range=(1, 2), max_features=100_395, sublinear_tf=True).fit_transform(reviews.X["text"])
    return Rows(X, reviews.y, pd.factorize(reviews.task)[0])


@cache
def corn(folder: Folder, content: str) -> Rows:
    """One of `CORN_CONTENTS` in 80 samples, from their spectra; each of three instruments is a task."""
    table = loadmat(*_files(CORN, folder))
    *spectra, contents = (table[key]["data"][0, 0] for key in ("m5spec", "mp5spec", "mp6spec", "propvals"))
    y = contents[:, CORN_CONTENTS.index(content)]
    return Rows(np.vstack(spectra), np.tile(y, 3), np.repeat(np.arange(3), len(y)))


def _files(source: Source, folder: Folder) -> list[io.BytesIO]:
    """In the order of their names, on which the splits depend."""
    return [io.BytesIO(content) for _, content in sorted(read_files(source, folder).items())]


def _complete_rows(frame: pd.DataFrame, target: str, task: str, features: list[str]) -> Rows:
    frame = frame.dropna(subset=[target, task, *features])
    return Rows(frame[features].to_numpy(float), frame[target].to_numpy(float), pd.factorize(frame[task], sort=True)[0])
