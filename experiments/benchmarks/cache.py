"""The peers' scores, kept beside the downloaded data sets so that a later run pays only for the product."""

from __future__ import annotations

import hashlib
import inspect
import json
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from experiments.benchmarks import scores
from torchmtl.data.datasets.fetching import cache_folder
from torchmtl.files import replacing

Scores = dict[str, float]

COMMON_LIBRARIES = ("numpy", "scipy", "pandas")


class ScoreCache:
    """One peer's scores, each in a file named by a hash of all that it depends on.

    Args:
        peer: The peer's name.
        code: Functions or modules. A change anywhere in their files, or in `scores`, computes the scores again.
        libraries: Names of distributions. So does another version of one; a missing one raises ModuleNotFoundError.
    """

    def __init__(self, peer: str, code: Iterable[Any], libraries: Iterable[str]) -> None:
        self.folder = cache_folder() / "peer_scores" / peer
        # Read once: a file that is edited during a run is no longer the code that runs.
        self.sources = tuple(Path(inspect.getfile(part)).read_bytes() for part in (*code, scores))
        self.versions = tuple((name, version(name)) for name in (*libraries, *COMMON_LIBRARIES))

    def get(self, inputs: tuple[Any, ...], compute: Callable[[], Scores]) -> Scores:
        """The stored scores for these inputs, or else those of `compute()`, which are stored unless it raises."""
        digest = hashlib.sha256()
        for piece in _pieces((self.sources, self.versions, inputs)):
            digest.update(hashlib.sha256(piece).digest())
        path = self.folder / f"{digest.hexdigest()}.json"
        try:
            return json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):
            pass
        result = compute()
        with replacing(path) as file:
            file.write(json.dumps(result).encode())
        return result


def _pieces(value: Any) -> Iterator[bytes]:
    """Bytes that are the same for equal values in any process, which a pickle's are not."""
    if isinstance(value, tuple):
        yield f"{len(value)} parts".encode()
        for part in value:
            yield from _pieces(part)
    elif isinstance(value, pd.DataFrame):
        yield repr([(name, str(dtype)) for name, dtype in value.dtypes.items()]).encode()
        yield from _pieces(pd.util.hash_pandas_object(value, index=False).to_numpy())
    elif sparse.issparse(value):
        matrix = value.tocsr().sorted_indices()
        yield from _pieces((matrix.shape, matrix.indptr, matrix.indices, matrix.data))
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype} {value.shape}".encode()
        yield repr(value.tolist()).encode() if value.dtype == object else value.tobytes()
    else:
        yield repr(value).encode()
