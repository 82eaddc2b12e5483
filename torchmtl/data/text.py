"""Free text as a sparse bag of words."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from scipy import sparse

# Scripts written without spaces (Thai, kana, Chinese) and emoji: each character is a token, and pairs act as words.
_SINGLE = "\u0e00-\u0e7f\u2600-\u27bf\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U0001f000-\U0003134f"
_STOPS = ".,;:!?\n。、"
_LETTER = rf"[^\s\x00-/:-@\[-`{{-\xbf\u2000-\u25ff\u3000-\u303f\ufe00-\ufe0f{_SINGLE}]"
_TOKEN = re.compile(rf"{_LETTER}+(?:'{_LETTER}+)*|[{_SINGLE}{_STOPS}]")


def tokens(text: str) -> list[str]:
    """Lower-case words, single Chinese characters, and the punctuation that ends a phrase."""
    return _TOKEN.findall(unicodedata.normalize("NFKC", text).casefold().replace("’", "'"))


def count_words(text: str) -> float:
    """Roughly how many words `text` has; two Chinese characters make one."""
    return sum(0.5 if re.match(f"[{_SINGLE}]", token) else 1 for token in tokens(text) if token not in _STOPS)


def _terms(text: str) -> list[str]:
    found = tokens(text)
    pairs = [f"{first} {second}" for first, second in pairwise(found) if first not in _STOPS and second not in _STOPS]
    return [token for token in found if token not in _STOPS] + pairs


class BagOfWords:
    """Tf-idf weights of tokens and of pairs of neighbouring tokens. `terms` names the columns.

    A term that occurs c times in a text, and in d of the n fitted texts, weighs
    (1 + log c)(1 + log((1 + n) / (1 + d))). Each row is then scaled to unit length.

    Example:
        >>> bag = BagOfWords.infer(["雾霾严重", "clear sky"])
        >>> bag.encode(["雾霾"]).nnz
        3
    """

    def __init__(self, terms: list[str], idf: np.ndarray) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer

        self.terms, self._idf = terms, idf
        self._vectorizer = TfidfVectorizer(analyzer=_terms, vocabulary=terms or [""], sublinear_tf=True)
        self._vectorizer.idf_ = idf if terms else np.ones(1)

    def __len__(self) -> int:
        return len(self.terms)

    @classmethod
    def infer(cls, texts: Iterable[str | None], *, max_terms: int = 2**17) -> BagOfWords:
        """The vocabulary of the `max_terms` terms that occur in most texts."""
        from sklearn.feature_extraction.text import TfidfVectorizer

        if max_terms < 1:
            raise ValueError(f"max_terms must be at least 1, not {max_terms}.")
        if not any(map(_terms, listed := _as_list(texts))):
            return cls([], np.empty(0))
        every = TfidfVectorizer(analyzer=_terms).fit(listed)
        kept = np.sort(np.argsort(every.idf_, kind="stable")[:max_terms])
        return cls(every.get_feature_names_out()[kept].tolist(), every.idf_[kept])

    def encode(self, texts: Iterable[str | None]) -> sparse.csr_array:
        """A row of tf-idf weights per text, of unit length unless it has no known term."""
        return sparse.csr_array(self._vectorizer.transform(_as_list(texts)))[:, : len(self)]

    def state(self) -> dict[str, Any]:
        """Plain values from which `from_state` rebuilds the vocabulary."""
        return {"terms": "\n".join(self.terms), "idf": torch.tensor(self._idf)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> BagOfWords:
        """The inverse of `state`."""
        return cls(state["terms"].split("\n") if state["terms"] else [], state["idf"].cpu().numpy())


def _as_list(texts: Iterable[str | None]) -> list[str]:
    if isinstance(texts, str):
        raise ValueError("Give a list of texts, not a single string.")
    return [text if isinstance(text, str) else "" for text in texts]
