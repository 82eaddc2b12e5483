import io
import shutil
from typing import NamedTuple

import pandas as pd
import pytest

from tests.cli.shops import sales
from torchmtl.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def frame(self):
        assert not self.status, self.err
        return pd.read_csv(io.StringIO(self.out))


@pytest.fixture(scope="session")
def shop_folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("shops")
    sales(60, 0).to_csv(root / "sales.csv", index=False)
    common = [str(root / "sales.csv"), "--target", "y", "--task", "shop", "--weight", "w", "--groups", "lot_id"]
    for command, more in {"fit": [], "transfer": ["--to", "Lyon"]}.items():
        assert main([command, *common, *more, "--out", str(root / command)]) == 0
    return root


@pytest.fixture(params=["fit", "transfer"])
def folder(request, shop_folders, tmp_path):
    """A copy of a folder of each command."""
    return shutil.copytree(shop_folders / request.param, tmp_path / "run")


@pytest.fixture
def command(tmp_path, capsys):
    """Runs the command. A frame among the words is saved as new.csv."""

    def command(*words):
        for frame in (word for word in words if isinstance(word, pd.DataFrame)):
            frame.to_csv(tmp_path / "new.csv", index=False)
        capsys.readouterr()
        status = main([str(tmp_path / "new.csv" if isinstance(word, pd.DataFrame) else word) for word in words])
        return Result(status, *capsys.readouterr())

    return command
