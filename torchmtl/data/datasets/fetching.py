"""A data set's files, from a folder or else from its publisher. Archives are read in memory and never unpacked."""

from __future__ import annotations

import gzip
import hashlib
import io
import os
import sys
import zlib
from collections.abc import Collection
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

from torchmtl.data.datasets.catalogue import Source
from torchmtl.data.names import listing
from torchmtl.files import replacing

Folder: TypeAlias = str | os.PathLike[str] | None

CACHE_VARIABLE = "TORCHMTL_CACHE"


def require(module: str) -> Any:
    """A module of the `datasets` extra."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f'This data set needs {module}. In the clone, run: pip install ".[datasets]"') from error


def read_files(source: Source, folder: Folder = None, verify: bool = True) -> dict[str, bytes]:
    """The content of each of the source's files.

    Args:
        source: The data set.
        folder: Holds, at any depth, the files (gzipped or not) or the archive as published. It is only read. None
            means the cache, into which the archive is downloaded if it is not there.
        verify: Check the SHA-256 of files found on disk. A download is always checked.
    """
    root = cache_folder() if folder is None else Path(folder).expanduser()
    if folder is not None and not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder. Name the folder that holds the files of {source.title}.")
    archive = PurePosixPath(source.url).name
    paths = {path.name: path for path in sorted(root.rglob("*"), reverse=True) if path.is_file()}
    loose = {name: path for name in source.checksums if (path := paths.get(name) or paths.get(f"{name}.gz"))}
    remedy = f"Fetch {source.url} and put it in {root}."
    if len(loose) == len(source.checksums):
        files = {name: _read(path) for name, path in loose.items()}
    elif archive in paths:
        files = _members(archive, paths[archive].read_bytes(), source.checksums)
    elif folder is None:
        return _download(source, root / archive, remedy)
    else:
        files = dict.fromkeys(loose, b"")
    _check(source, files, str(paths.get(archive, root)), remedy, verify)
    return {name: files[name] for name in source.checksums}


def cache_folder() -> Path:
    """Where downloads are kept."""
    return Path(os.environ.get(CACHE_VARIABLE) or require("pooch").os_cache("torchmtl")).expanduser()


def _read(path: Path) -> bytes:
    try:
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged ({error}). Fetch it again.") from None


def _download(source: Source, path: Path, remedy: str) -> dict[str, bytes]:
    downloader, content = require("pooch").HTTPDownloader(progressbar=sys.stderr.isatty()), io.BytesIO()
    try:
        downloader(source.url, content, None)
    except OSError as error:
        raise ConnectionError(f"Could not download {source.title} ({type(error).__name__}). {remedy}") from error
    files = _members(path.name, content.getvalue(), source.checksums)
    _check(source, files, "the download", remedy, verify=True)
    with replacing(path) as file:
        file.write(content.getvalue())
    return {name: files[name] for name in source.checksums}


def _members(name: str, content: bytes, wanted: Collection[str]) -> dict[str, bytes]:
    """The wanted files in an archive and in the archives inside it."""
    if name in wanted:
        return {name: content}
    try:
        libarchive = require("libarchive")
    except (OSError, AttributeError, TypeError) as error:  # how ctypes reports a missing library, by system
        raise ImportError(
            f"Reading {name} needs the system's libarchive. Install it (apt install libarchive13, brew install "
            "libarchive or conda install libarchive), or unpack the archive and name its folder."
        ) from error
    files: dict[str, bytes] = {}
    try:
        with libarchive.memory_reader(content) as archive:
            for entry in archive:
                inner = PurePosixPath(os.fsdecode(entry.pathname)).name
                if inner in wanted or (inner.endswith((".zip", ".rar")) and not inner.startswith(".")):
                    files |= _members(inner, b"".join(entry.get_blocks()), wanted)
    except libarchive.ArchiveError as error:
        raise ValueError(
            f"{name} cannot be read as an archive ({error.msg}). Fetch it again, or unpack it and name its folder."
        ) from None
    return files


def _check(source: Source, files: dict[str, bytes], where: str, remedy: str, verify: bool) -> None:
    if absent := [name for name in source.checksums if name not in files]:
        raise FileNotFoundError(f"{source.title}: {where} lacks {listing(absent, 3)}. {remedy}")
    for name, checksum in source.checksums.items():
        if verify and hashlib.sha256(files[name]).hexdigest() != checksum:
            raise ValueError(f"{name} in {where} is not the published file: its SHA-256 differs. {remedy}")
