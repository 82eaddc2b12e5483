import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer

from torchmtl.data.datasets import load_posts
from torchmtl.data.text import BagOfWords

POSTS = pd.DataFrame(
    {
        "city": ["北京", "Xi'an", "北京", "北京"],
        "day": ["2013-11-14 00:30+08:00", "2013-11-14 12:00+08:00", "2013-11-15 08:00+08:00", "2013-11-14 23:00+08:00"],
        "text": ["今天雾霾", "蓝天白云", None, "严重污染"],
    }
)
AQI = pd.DataFrame(
    {"city": ["北京", "xi'an", "xi'an"], "day": ["2013-11-14"] * 2 + ["2013-11-15"], "aqi": [310, 40, 55]}
)


def test_one_bag_for_each_city_and_local_day():
    rows = load_posts(POSTS, AQI)
    assert rows.task.tolist() == ["xi'an", "北京", "北京"]
    assert pd.DatetimeIndex(rows.day).day.tolist() == [14, 14, 15]
    np.testing.assert_array_equal(rows.y, [40, 310, np.nan])
    texts = ["蓝天白云", "今天雾霾。严重污染", ""]
    bag = BagOfWords.infer(texts)
    assert "雾 霾" in bag.terms and "霾 严" not in bag.terms
    np.testing.assert_allclose(rows.X.toarray(), bag.encode(texts).toarray())
    assert load_posts(POSTS, AQI, max_terms=5).X.shape == (3, 5)


def test_files_as_people_save_them_equal_frames(tmp_path):
    POSTS.rename(columns=str.title).to_csv(tmp_path / "posts.csv", index=False, encoding="utf-16", sep="\t")
    AQI.assign(day=["14.11.2013", "14.11.2013", "15.11.2013"]).to_excel(tmp_path / "aqi.xlsx", index=False)
    expected = load_posts(POSTS.assign(day=pd.to_datetime(POSTS["day"])), AQI)
    rows = load_posts(tmp_path / "posts.csv", tmp_path / "aqi.xlsx")
    np.testing.assert_array_equal(rows.X.toarray(), expected.X.toarray())
    np.testing.assert_array_equal(rows.y, expected.y)


def test_counts_are_added_up_and_weighted_as_scikit_learn_does(tmp_path):
    counts = sparse.random_array((4, 100_395), density=0.01, rng=np.random.default_rng(0), format="csr")
    counts.data = np.ceil(5 * counts.data)
    sparse.save_npz(tmp_path / "counts.npz", counts)
    posts, aqi = POSTS[["city"]].assign(day=[1, 1, 2, 1]), AQI.assign(day=[1, 1, 2])
    rows = load_posts(posts, aqi, counts=tmp_path / "counts.npz")
    totals = sparse.vstack([counts[[1]], counts[[0]] + counts[[3]], counts[[2]]])
    assert abs(rows.X - TfidfTransformer(sublinear_tf=True).fit_transform(totals)).max() < 1e-12
    np.testing.assert_array_equal(rows.y, [40, 310, np.nan])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"aqi": AQI.assign(aqi=[310, -999, 55])}, "-999 is no AQI"),
        ({"aqi": AQI.assign(day="2013-11-14")}, "second for its city and day"),
        ({"aqi": AQI.assign(city=["北京", "Xian", "Xian"])}, "Spell each city alike"),
        ({"aqi": AQI.assign(day=[1, 1, 2])}, "No city and day has both"),
        ({"aqi": AQI.assign(day=["01/11/2013", "01/11/2013", "02/11/2013"])}, "day or the month first"),
        ({"posts": POSTS.assign(city=["北京", None, "北京", "北京"])}, "column 'city' is empty"),
        ({"posts": POSTS.rename(columns={"text": "texts"})}, "Did you mean 'texts'"),
        ({"counts": sparse.eye_array(3)}, "3 rows, but posts has 4"),
        ({"counts": 0.5 * sparse.eye_array(4)}, "whole numbers"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(ValueError, match=message):
        load_posts(**{"posts": POSTS, "aqi": AQI} | change)
