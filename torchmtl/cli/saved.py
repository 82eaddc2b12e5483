"""A folder's model, and what `columns.json` knows beside it."""

from __future__ import annotations

import json
import math
from argparse import Namespace
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torchmtl
from torchmtl.cli import folder
from torchmtl.cli.devices import usable_device
from torchmtl.cli.inputs import FILE, Training
from torchmtl.cli.options import COMMANDS, read_config
from torchmtl.data.tables.record import Reading
from torchmtl.migrate import folder_record

ROLES = ("target", "weight", "groups")


@dataclass
class Saved:
    """A folder written by `fit`, `transfer` or `update`.

    Attributes:
        layout: The contents of `columns.json`.
        tasks: The known labels of each task column. The column is `FILE` if each file is a task.
        to: The target task of a transfer.
        record: How each feature is read.
    """

    path: Path
    model: Any
    layout: dict[str, Any]
    tasks: dict[str, list[str]]
    to: str | None
    record: dict[str, Reading]

    @classmethod
    def open(cls, options: Namespace) -> Saved:
        path, device = Path(options.model), usable_device(options.device)
        if not (file := path / folder.COLUMNS).is_file():
            raise ValueError(f"{path} is not a folder written by torchmtl fit or transfer. Run one of them first.")
        try:
            layout = json.loads(file.read_bytes())
            task, labels, to, amendments = layout["task"], layout["tasks"], layout["to"], folder_record(layout)
            tasks = {name: labels[name] for name in task} if isinstance(task, list) else {task or FILE: labels}
        except (ValueError, TypeError, KeyError):
            raise ValueError(f"{file} is damaged. Restore it from a copy, or fit again.") from None
        model = torchmtl.load(path / folder.MODEL).to(device)
        record = {name: replace(one, **amendments.get(name, {})) for name, one in model.schema_.record.items()}
        return cls(path, model, layout, tasks, to, {name: record[name] for name in record if name not in tasks})

    @cached_property
    def config(self) -> dict[str, Any]:
        """The options in `config.yaml`, if the folder has it."""
        path = self.path / folder.CONFIG
        return read_config(path, COMMANDS["transfer" if self.to else "fit"].options) if path.is_file() else {}

    def column(self, role: str) -> str | None:
        """The column that had one of `ROLES` in the fit. Earlier formats name it in `config.yaml` alone."""
        return self.layout[role] if role in self.layout else self.config.get(role)

    def reading(self, role: str) -> Reading | None:
        """How that column was read. Of earlier formats, only how the features' numbers were written is known."""
        if role in self.layout.get("readings", {}):
            return Reading(**self.layout["readings"][role])
        like = max(self.record.values(), key=lambda reading: reading.decimal is not None)
        written: dict[str, Any] = {"decimal": like.decimal, "style": like.style, "missing": like.missing}
        return None if role == "groups" else Reading("number", **written, span=(-math.inf, math.inf), untyped=True)


def first_layout(rows: Training, model: Any, to: str | None) -> dict[str, Any]:
    """What `columns.json` holds after a fit."""
    tasks = {str(name): sorted(labels.unique()) for name, labels in rows.tasks.items()}
    return {
        **tasks_entries(tasks),
        "to": to,
        **dict.fromkeys(ROLES),
        **{role: name for role, (name, _) in rows.roles.items()},
        "readings": {role: asdict(replace(reading, levels=None)) for role, (_, reading) in rows.roles.items()},
        "columns": {field["name"]: field["reading"] for field in model.schema_.fields},
    }


def tasks_entries(tasks: dict[str, list[str]]) -> dict[str, Any]:
    """`Saved.tasks` as `columns.json` holds it."""
    (name, labels), *others = tasks.items()
    return {"task": list(tasks), "tasks": tasks} if others else {"task": name or None, "tasks": labels}


def save(draft: Path, model: Any, layout: dict[str, Any]) -> None:
    torchmtl.save(model, draft / folder.MODEL)
    (draft / folder.COLUMNS).write_text(json.dumps(layout, indent=1, ensure_ascii=False), "utf-8")
