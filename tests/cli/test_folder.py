import errno
from pathlib import Path

import pytest

from torchmtl.cli.folder import check_usable, replacing_folder


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def run(out, text, names=("model.pt", "plots/gain.png"), failure=None):
    check_usable(out)
    with replacing_folder(out) as draft:
        for name in names:
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text(text)
        if failure:
            raise failure


def test_a_run_replaces_the_earlier_one_and_keeps_the_users_files(tmp_path):
    out = tmp_path / "out"
    run(out, "old", ["model.pt", "plots/gain.png", "tensorboard/old"])
    (out / "plots" / "mine.png").write_text("mine")
    run(out, "new")
    found = contents(out)
    del found[".torchmtl-files"]
    assert found == {"model.pt": "new", "plots/gain.png": "new", "plots/mine.png": "mine"}
    assert list(tmp_path.iterdir()) == [out] and not (out / "tensorboard").exists()


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize("moves", range(-1, 6))
def test_a_failure_at_any_moment_leaves_the_earlier_run_whole(tmp_path, monkeypatch, failure, moves):
    run(tmp_path / "out", "old")
    before, rename, calls = contents(tmp_path), Path.rename, []

    def failing(source, destination):
        rename(source, destination)
        calls.append(source)
        if len(calls) == moves + 1:
            raise failure

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(type(failure)):
        run(tmp_path / "out", "new", failure=failure if moves < 0 else None)
    assert contents(tmp_path) == before and len(list(tmp_path.iterdir())) == 1


def test_what_is_not_ours_is_never_replaced(tmp_path):
    out = tmp_path / "out"
    run(out, "old")
    (out / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="notes.txt was not written by torchmtl"):
        run(out, "new", ["notes.txt"])
    with pytest.raises(ValueError, match="holds other files"):
        run(tmp_path, "new")
    with pytest.raises(ValueError, match="is a file"):
        run(out / "notes.txt", "new")
    assert contents(tmp_path) == before


def test_a_linked_folder_stays_a_link(tmp_path):
    run(tmp_path / "real", "old")
    (tmp_path / "link").symlink_to(tmp_path / "real")
    run(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real" / "model.pt").read_text() == "new"
