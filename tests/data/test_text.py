import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from torchmtl.data.text import BagOfWords


def test_weights_equal_scikit_learns():
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice([f"w{word}" for word in range(40)], rng.integers(1, 30))) for _ in range(30)]
    bag = BagOfWords.infer(texts[:5])
    peer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True).fit(texts[:5])
    assert sorted(bag.terms) == sorted(peer.vocabulary_)
    order = [peer.vocabulary_[term] for term in bag.terms]
    np.testing.assert_allclose(bag.encode(texts).toarray(), peer.transform(texts).toarray()[:, order], atol=1e-12)


def test_chinese_gives_characters_and_pairs_within_a_phrase():
    assert set(BagOfWords.infer(["雾霾，ＰＭ高"]).terms) == {"雾", "霾", "雾 霾", "pm", "高", "pm 高"}


def test_the_commonest_terms_are_kept_and_missing_text_is_empty():
    bag = BagOfWords.infer(["smog again", "Smog, smog!", None], max_terms=1)
    assert bag.terms == ["smog"]
    assert bag.encode(["smog smog", None, "clear"]).toarray().tolist() == [[1], [0], [0]]
    assert BagOfWords.infer(["..."]).encode(["word"]).shape == (1, 0)
