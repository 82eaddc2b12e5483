"""From a YAML file and overrides to a `Study`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from experiments.air import JointCities, NearAndFar
from experiments.penalties import Penalties
from experiments.published import Jura, School
from experiments.series import SeriesRates
from experiments.shifts import ModelShifts
from experiments.study import Study
from torchmtl.data.names import suggestion

try:
    from omegaconf import DictConfig, OmegaConf
    from omegaconf.errors import OmegaConfBaseException
except ImportError as error:
    raise ImportError('The experiments need their extra. In the clone, run: pip install ".[experiments]"') from error

STUDIES = {
    "penalties": Penalties,
    "series_rates": SeriesRates,
    "model_shifts": ModelShifts,
    "joint_cities": JointCities,
    "near_and_far": NearAndFar,
    "school": School,
    "jura": Jura,
}


def load(path: Path, overrides: Sequence[str] = (), data_folder: str | None = None) -> Study:
    """The study that the file names under `experiment`. Unknown keys and values of the wrong type are errors."""
    try:
        given = OmegaConf.create(path.read_text(encoding="utf-8-sig"))
        if not isinstance(given, DictConfig):
            raise ValueError("it must hold one `key: value` a line.")
        given.merge_with_dotlist(list(overrides))
        if (name := str(given.get("experiment"))) not in STUDIES:
            raise ValueError(f"there is no experiment {name!r}. {suggestion(name, STUDIES)}")
        config = OmegaConf.merge(OmegaConf.structured(STUDIES[name]), given)
        if data_folder is not None and "data" in config:
            config.data.folder = data_folder
        study: Any = OmegaConf.to_object(config)
    except OmegaConfBaseException as error:
        raise ValueError(f"In {path} and its overrides, {error.full_key}: {str(error).splitlines()[0]}") from None
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise ValueError(f"In {path} and its overrides, {' '.join(str(error).split())}") from None
    return study
