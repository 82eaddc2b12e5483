"""Small generated files in the formats of the public data sets."""

import gzip

import numpy as np
import pandas as pd
import rdata
from scipy.io import savemat

from torchmtl.data.datasets import catalogue

DAYS = 16


def hours(generator):
    time = pd.date_range("2014-01-01", periods=24 * DAYS, freq="h")
    weather = {name: generator.normal(10, 3, DAYS).repeat(24) for name in ("DEWP", "TEMP", "PRES")}
    pm25 = 8 * weather["DEWP"].clip(1) + generator.uniform(0, 20, len(time))
    clock = {name: getattr(time, name) for name in ("year", "month", "day", "hour")}
    return pd.DataFrame(clock | weather), pm25, generator.uniform(1, 5, len(time))


def five_cities(folder, generator):
    for name in catalogue.FIVE_CITIES.checksums:
        table, pm25, wind = hours(generator)
        own = {"PM_US Post": pm25, "HUMI": 50.0, "Iws": wind, "cbwd": generator.choice(["NW", "SE", "cv"], len(wind))}
        table.assign(**own).to_csv(folder / name, index=False)


def beijing_sites(folder, generator):
    for name in catalogue.BEIJING_SITES.checksums:
        table, pm25, wind = hours(generator)
        own = {"PM2.5": pm25, "RAIN": 0, "WSPM": wind, "wd": generator.choice(["NNW", "S"], len(wind))}
        table.assign(**own, station=name.split("_")[2]).to_csv(folder / f"{name}.gz", index=False)


def school(folder, generator):
    X, Y = np.empty((1, 5), object), np.empty((1, 5), object)
    for at in range(5):
        X[0, at] = np.column_stack([generator.integers(0, 2, (24, 3)), np.ones(24)]).astype(np.uint8)
        Y[0, at] = (30 * X[0, at][:, :1] + 5 * at + generator.integers(1, 9, (24, 1))).astype(np.uint8)
    savemat(folder / "school.mat", {"X": X, "Y": Y})


def jura(folder, generator):
    def sites(count):
        x, y = generator.uniform(0, 5, (2, count))
        metals = {name: np.exp(np.sin(x) + generator.normal(0, 0.1, count)) for name in ("Cd", "Ni", "Zn")}
        return pd.DataFrame({"Xloc": x, "Yloc": y} | metals, index=pd.RangeIndex(1, count + 1))

    rdata.write_rda(folder / "jura.rda", {"prediction.dat": sites(20), "validation.dat": sites(8)}, compression="xz")


def movie_reviews(folder, generator):
    for critic in {name.partition(".")[2] for name in catalogue.MOVIE_REVIEWS.checksums}:
        stars = np.arange(DAYS) % 5
        lines = [" ".join(["a", *["fine"] * n, *["dull"] * (4 - n), f"film{at}"]) for at, n in enumerate(stars)]
        (folder / f"subj.{critic}.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
        np.savetxt(folder / f"rating.{critic}", stars / 4)


def write(folder, *makers):
    for make in makers or (five_cities, beijing_sites, school, jura, movie_reviews):
        (folder / make.__name__).mkdir()
        make(folder / make.__name__, np.random.default_rng(0))
    return folder
