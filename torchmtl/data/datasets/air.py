"""Daily air quality and weather in Chinese cities, from hourly records."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
import pandas as pd

from torchmtl.data.datasets import catalogue
from torchmtl.data.datasets.fetching import Folder, read_files
from torchmtl.data.datasets.rows import TaskRows

PM25_BREAKPOINTS = (0, 35, 75, 115, 150, 250, 350, 500)  # µg/m³, as a 24-hour mean
AQI_BREAKPOINTS = (0, 50, 100, 150, 200, 300, 400, 500)
FEWEST_HOURS = 20  # of readings in a day that has a mean
SENTINELS = (-9999, 999990)  # the publishers' codes for a missing reading


def aqi_from_pm25(pm25: Any) -> np.ndarray:
    """China's air quality index (HJ 633-2012) for 24-hour means of PM2.5 in µg/m³.

    It is linear between the breakpoints, rounded up, and at most 500. NaN stays NaN.
    """
    values = np.asarray(pm25, dtype=float)
    if (values < 0).any():
        raise ValueError(f"PM2.5 cannot be {np.nanmin(values):g}. Replace codes for a missing value with NaN.")
    return np.ceil(np.interp(values, PM25_BREAKPOINTS, AQI_BREAKPOINTS).round(9))


def load_five_cities(folder: Folder = None, *, verify: bool = True) -> TaskRows:
    """Daily AQI at the US posts in Beijing, Chengdu, Guangzhou, Shanghai and Shenyang, 2010 to 2015.

    The features are the day's mean dew point, temperature, pressure and humidity, the mean log of the cumulated wind
    speed, and the share of hours with a northerly wind. A mean of fewer than 20 hours is NaN.

    Args:
        folder: Holds the files, gzipped or not, or the published archive. None downloads them once, into a cache.
        verify: Check the SHA-256 of files found on disk.
    """
    hours = []
    for name, content in read_files(catalogue.FIVE_CITIES, folder, verify).items():
        table = _table(content)
        own = {"humidity": table["HUMI"], "wind": np.log1p(table["Iws"])}
        hours.append(_hours(table, name.partition("PM")[0], "PM_US Post", "cbwd").assign(**own))
    return _daily(pd.concat(hours))


def load_beijing_sites(folder: Folder = None, *, verify: bool = True) -> TaskRows:
    """Daily AQI at twelve stations in Beijing, March 2013 to February 2017.

    The features are the day's mean dew point, temperature, pressure, rain and wind speed, and the share of hours with
    a northerly wind. The rest is as in `load_five_cities`.
    """
    hours = []
    for table in map(_table, read_files(catalogue.BEIJING_SITES, folder, verify).values()):
        hours.append(_hours(table, table["station"], "PM2.5", "wd").assign(rain=table["RAIN"], wind=table["WSPM"]))
    return _daily(pd.concat(hours))


def _table(content: bytes) -> pd.DataFrame:
    return pd.read_csv(io.BytesIO(content), na_values=SENTINELS)


def _hours(table: pd.DataFrame, site: Any, pm25: str, direction: str) -> pd.DataFrame:
    columns = {
        "site": site,
        "day": pd.to_datetime(table[["year", "month", "day"]]),
        "pm25": table[pm25],
        "dew_point": table["DEWP"],
        "temperature": table["TEMP"],
        "pressure": table["PRES"],
        "northerly": table[direction].str.contains("N").astype(float).where(table[direction].notna()),
    }
    return pd.DataFrame(columns)


def _daily(hours: pd.DataFrame) -> TaskRows:
    groups = hours.groupby(["site", "day"])
    days = groups.mean().where(groups.count() >= FEWEST_HOURS).reset_index()
    site, day, pm25 = (days.pop(name).to_numpy() for name in ("site", "day", "pm25"))
    return TaskRows(days, aqi_from_pm25(pm25), site.astype(str), day)
