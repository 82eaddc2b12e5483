"""Free text as a sparse bag of words."""

from __future__ import annotations

import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterable
from itertools import count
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


def inverse_frequency(texts_with_term: np.ndarray, texts: int) -> np.ndarray:
    """1 + log((1 + n) / (1 + d)), for a term that is in d of n texts."""
    return 1 + np.log((1 + texts) / (1 + texts_with_term))


def tf_idf(counts: sparse.csr_array, idf: np.ndarray) -> sparse.csr_array:
    """(1 + log count)·idf, in rows of unit length. Every stored count must be at least 1."""
    bag = counts.astype(float)
    bag.data = (1 + np.log(bag.data)) * idf[bag.indices]
    bag.data /= np.repeat(np.sqrt(bag.power(2).sum(axis=1)), np.diff(bag.indptr))
    return bag


class BagOfWords:
    """Tf-idf weights of tokens and of pairs of neighbouring tokens.

    A term that occurs c times in a text, and in d of the n fitted texts, weighs
    (1 + log c)(1 + log((1 + n) / (1 + d))). Each row is then scaled to unit length.

    Example:
        >>> bag = BagOfWords.infer(["雾霾严重", "clear sky"])
        >>> bag.encode(["雾霾"]).nnz
        3
    """

    def __init__(self, words: list[str], keys: np.ndarray, idf: np.ndarray) -> None:
        self._words, self._keys, self._idf = words, keys, idf
        self._ids = {word: position for position, word in enumerate(words, start=1)}

    def __len__(self) -> int:
        return len(self._keys)

    @classmethod
    def infer(cls, texts: Iterable[str | None], *, max_terms: int = 2**17) -> BagOfWords:
        """The vocabulary of the `max_terms` terms that occur in most texts."""
        if max_terms < 1:
            raise ValueError(f"max_terms must be at least 1, not {max_terms}.")
        seen, stream, lengths = _read(texts)
        words = sorted(word for word in seen if word not in _STOPS)
        rows, keys = cls(words, np.empty(0), np.empty(0))._occurrences(seen, stream, lengths)
        keys, columns = np.unique(keys, return_inverse=True)
        texts_with_term = np.bincount(_counts(rows, columns, (len(lengths), len(keys))).indices, minlength=len(keys))
        kept = np.sort(np.argsort(-texts_with_term, kind="stable")[:max_terms])
        return cls(words, keys[kept], inverse_frequency(texts_with_term[kept], len(lengths)))

    @property
    def terms(self) -> list[str]:
        """The term of each column; the two tokens of a pair are joined by a space."""
        words = ["", *self._words]
        return [f"{words[key // len(words)]} {words[key % len(words)]}".strip() for key in self._keys.tolist()]

    def counts(self, texts: Iterable[str | None]) -> sparse.csr_array:
        """How often each term occurs in each text. A missing text has no terms."""
        seen, stream, lengths = _read(texts)
        rows, keys = self._occurrences(seen, stream, lengths)
        columns = np.searchsorted(self._keys, keys)
        known = np.append(self._keys, -1)[columns] == keys
        return _counts(rows[known], columns[known], (len(lengths), len(self)))

    def encode(self, texts: Iterable[str | None]) -> sparse.csr_array:
        """A row of tf-idf weights per text, of unit length unless it has no known term."""
        return tf_idf(self.counts(texts), self._idf)

    def state(self) -> dict[str, Any]:
        """Plain values from which `from_state` rebuilds the vocabulary."""
        return {"words": "\n".join(self._words), "keys": torch.tensor(self._keys), "idf": torch.tensor(self._idf)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> BagOfWords:
        """The inverse of `state`."""
        words = state["words"].split("\n") if state["words"] else []
        return cls(words, state["keys"].cpu().numpy(), state["idf"].cpu().numpy())

    def _occurrences(self, seen: list[str], stream: np.ndarray, lengths: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The row and key of every term: a for the word with id a, and a (words + 1) + b for the pair (a, b)."""
        ids = np.array([self._ids.get(token, 0) for token in seen], dtype=np.int64)[stream]
        rows = np.repeat(np.arange(len(lengths)), lengths)
        word = ids > 0
        pair = word[:-1] & word[1:] & (rows[:-1] == rows[1:])
        pair_keys = ids[:-1][pair] * (len(self._words) + 1) + ids[1:][pair]
        return np.concatenate([rows[word], rows[1:][pair]]), np.concatenate([ids[word], pair_keys])


def _read(texts: Iterable[str | None]) -> tuple[list[str], np.ndarray, list[int]]:
    """The distinct tokens, all texts end to end as positions among them, and each text's length."""
    if isinstance(texts, str):
        raise ValueError("Give a list of texts, not a single string.")
    seen: dict[str, int] = defaultdict(count().__next__)
    stream, lengths = array("q"), []
    for text in texts:
        found = tokens(text) if isinstance(text, str) else []
        stream.extend(map(seen.__getitem__, found))
        lengths.append(len(found))
    return list(seen), np.asarray(stream, dtype=np.int64), lengths


def _counts(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.coo_array((np.ones(len(rows)), (rows, columns)), shape=shape).tocsr()
