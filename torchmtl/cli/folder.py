"""The output folder. A run is built aside and then swapped in, and replaces only what an earlier run wrote."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MODEL, COLUMNS, CONFIG, PLOTS, EVENTS = "model.pt", "columns.json", "config.yaml", "plots", "tensorboard"
ROWS, UPDATES, AT_FIT, MANIFEST = "fingerprints.npy", "updates.txt", "at-fit", ".torchmtl-files"
_USUAL = [MODEL, COLUMNS, CONFIG, ROWS, UPDATES, "report.txt", "report.csv", "report.json"]
_USUAL += [f"{PLOTS}/*.png", f"{EVENTS}/events.*", f"{AT_FIT}/**/*.*"]


def our_files(out: Path) -> set[Path]:
    """The files in `out` that a run wrote, relative to it."""
    if not (out / MANIFEST).is_file():
        return set()
    listed = map(Path, [MANIFEST, *(out / MANIFEST).read_text("utf-8").splitlines()])
    return {name for name in listed if (out / name).is_file() and (out / name).resolve().is_relative_to(out.resolve())}


def run_files(model: Path) -> set[Path]:
    """`our_files` of a folder that is known to hold a model. If it was copied without its list, the usual ones."""
    return our_files(model) or {path.relative_to(model) for pattern in _USUAL for path in model.glob(pattern)}


def check_usable(out: Path) -> None:
    """Raise unless `out` is new, empty or an earlier run's."""
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is a file. Give --out the name of a folder.")
    if out.is_dir() and not our_files(out) and any(not path.name.startswith(".") for path in out.iterdir()):
        raise ValueError(f"{out} holds other files and was not written by torchmtl. Give --out a new or empty folder.")


@contextmanager
def replacing_folder(out: Path, *, updating: bool = False) -> Iterator[Path]:
    """An empty folder whose files take the place of the earlier run's in `out`, if the block ends without an error."""
    out = out.resolve()
    # Renaming needs one file system, and `out` may be a mounted volume or lie in a folder that is not ours to write.
    beside = not out.exists() or (os.access(out.parent, os.W_OK) and not os.path.ismount(out))
    work = (out.parent if beside else out) / f".{out.name}.draft-{uuid.uuid4().hex[:8]}"
    draft, earlier = work / "new", work / "earlier"
    draft.mkdir(parents=True)
    try:
        yield draft
        files = sorted(path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
        (draft / MANIFEST).write_text("".join(f"{name.as_posix()}\n" for name in files), "utf-8")
        if out.exists():
            _swap(draft, [Path(MANIFEST), *files], out, run_files(out) if updating else our_files(out), earlier)
        else:
            draft.rename(out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if not any(path.is_file() for path in earlier.rglob("*")):  # Else even the undoing failed: keep them.
            shutil.rmtree(work, ignore_errors=True)


def _swap(draft: Path, files: list[Path], out: Path, old: set[Path], earlier: Path) -> None:
    """Move the earlier run's files out and the new ones in. On any failure or interruption, undo it."""
    for name in files:
        if name not in old and os.path.lexists(out / name):
            raise ValueError(f"{out / name} was not written by torchmtl, and would be replaced. Move it away.")
    moves = [(out / name, earlier / name) for name in old] + [(draft / name, out / name) for name in files]
    for _, destination in moves:
        destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        for source, destination in moves:
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(moves):
            if not os.path.lexists(source):
                destination.rename(source)
        raise
    shutil.rmtree(earlier, ignore_errors=True)
    for folder in sorted({parent for name in old for parent in name.parents[:-1]}, reverse=True):
        with suppress(OSError):  # It is still in use.
            (out / folder).rmdir()
