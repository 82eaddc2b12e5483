"""Public data sets, and posts with an air-quality index, as rows of related tasks.

The loaders need the `datasets` extra. The LightningDataModules are in `torchmtl.data.datasets.modules`, so that
loading a data set does not import Lightning.
"""

from torchmtl.data.datasets.air import aqi_from_pm25, load_beijing_sites, load_five_cities
from torchmtl.data.datasets.posts import load_posts
from torchmtl.data.datasets.published import load_jura, load_movie_reviews, load_school
from torchmtl.data.datasets.rows import TaskRows

__all__ = [
    "TaskRows",
    "aqi_from_pm25",
    "load_beijing_sites",
    "load_five_cities",
    "load_jura",
    "load_movie_reviews",
    "load_posts",
    "load_school",
]
