"""The `data` section of a config."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from torchmtl.data import datasets
from torchmtl.data.names import suggestion

ORIGINS = {
    "five_cities": "weather and PM2.5 in five Chinese cities (Liang et al. 2016), not the papers' Weibo posts",
    "beijing_sites": "weather and PM2.5 at stations in Beijing (Zhang et al. 2017), not the papers' Weibo posts",
    "movie_reviews": "movie reviews (Pang and Lee 2005) with critics as cities, not the papers' Weibo posts",
    "posts": "the user's own posts and AQI",
}


def _absolute(path: str | None) -> str | None:
    return None if path is None else str(Path(path).expanduser().resolve())


@dataclass(kw_only=True)
class Files:
    """Where a public data set is, and whether to check its SHA-256. With no folder, it is downloaded."""

    folder: str | None = None
    verify: bool = True

    def __post_init__(self) -> None:
        self.folder = _absolute(self.folder)


@dataclass(kw_only=True)
class Daily(Files):
    """A data set with one row per city and day. From `posts` on, the keys are the arguments of `load_posts`."""

    name: str
    posts: str | None = None
    aqi: str | None = None
    counts: str | None = None
    columns: list[str] = field(default_factory=lambda: ["city", "day", "text", "aqi"])
    day_first: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.posts, self.aqi, self.counts = map(_absolute, (self.posts, self.aqi, self.counts))
        if self.name not in ORIGINS:
            raise ValueError(f"there is no data.name {self.name!r}. {suggestion(self.name, ORIGINS)}")
        if not (self.posts and self.aqi) if self.name == "posts" else (self.posts or self.aqi or self.counts):
            raise ValueError("for your own tables, give all of data.name=posts, data.posts=FILE and data.aqi=FILE.")

    @property
    def label(self) -> str:
        return "rating" if self.name == "movie_reviews" else "AQI"

    def load(self) -> datasets.TaskRows:
        if self.name == "posts":
            return datasets.load_posts(
                self.posts, self.aqi, counts=self.counts, columns=self.columns, day_first=self.day_first
            )
        rows = getattr(datasets, f"load_{self.name}")(self.folder, verify=self.verify)
        if self.name != "movie_reviews":
            return rows
        rows = rows.take(np.random.default_rng(0).permutation(len(rows.y)))  # the files are sorted by rating
        table = rows.X.assign(city=rows.task, aqi=rows.y, day=rows.X.groupby(rows.task).cumcount())
        return datasets.load_posts(table, table)
