"""Fitted state and output folders of earlier formats, as today's code expects them."""

from __future__ import annotations

import math
from typing import Any

_FIRST_YEAR = 1969  # up to format 2, the earliest that two digits stood for
_UNGROUPED = {"grouping": {"ids": None, "column": None, "order": None}}
_ADDED: list[tuple[set[str], dict[str, Any]]] = [  # in format 3, to the states that have these keys
    ({"scaler", "tuned"}, _UNGROUPED | {"task_column": None, "calibration": None}),
    ({"sources", "target"}, _UNGROUPED | {"named": [], "calibration": None}),
    ({"kernel", "solution"}, _UNGROUPED | {"task_column": None}),
]


def upgrade(state: Any) -> Any:
    """`state` in today's format. A `state_dict` has no version, so each part is known by its keys."""
    if isinstance(state, list):
        return [upgrade(item) for item in state]
    if not isinstance(state, dict):
        return state
    if state.keys() == {"layout", "width", "fields", "ignored"}:
        return state | {"fields": [field if "reading" in field else _field(field) for field in state["fields"]]}
    added = next((entries for keys, entries in _ADDED if keys <= state.keys()), {})
    state = added | {key: upgrade(value) for key, value in state.items()}
    if "calibration" in state and "trend" in state.get("solution", {}).get("state", {}):
        state["calibration"] = None  # `solvers.earlier` gives such a model other variances
    if "time" not in state and {"scaler", "tuned"} <= state.keys():
        state = _regressor(state)
    if "time" not in state and {"sources", "target"} <= state.keys():
        state = _transfer(state)
    return _updatable(state) if "grouping" in state and "trained" not in state else state


def _updatable(old: dict[str, Any]) -> dict[str, Any]:
    """Up to format 5, a fit had one task column and no updates, and did not keep how it scaled its weights."""
    if "kernel" in old:
        return old | {"trained": False}
    weight = old.get("target", old)["weight"]
    equal = bool((weight == weight[0]).all())
    weighing = [float(weight[0]) if equal else None, not equal]
    added = {"trained": False, "weighing": weighing, "drift": [len(weight), 0, 0, 0]}
    return old | added | ({"task_columns": None, "tuned_tasks": len(old["labels"])} if "labels" in old else {})


def _regressor(old: dict[str, Any]) -> dict[str, Any]:
    """Up to format 3, labels were only centred and scaled, and there were no terms for the time or for groups."""
    tuned = old["tuned"]
    warp = {"centre": tuned["centre"], "scale": tuned["scale"]}
    tuned = {
        "model": tuned["model"],
        "warp": warp,
        "widening": 0 * tuned["scale"] + _widening(len(old["y"])),
        "doubt": 0 * tuned["scale"],
    }
    kept = {key: value for key, value in old.items() if key not in ("groups", "repeats")}
    return kept | {"tuned": tuned, "time": None, "group": None, "calibration": None}


def _widening(rows: int) -> float:
    """It was not kept. About ten hyperparameters are usually settled by the labels."""
    return 1 + 10 / (20 + rows)


def _transfer(old: dict[str, Any]) -> dict[str, Any]:
    """Up to format 3, the same held for a target, and it was no task of the sources' model."""
    target, one = old["target"], old["target"]["y"].new_ones(1)
    x = target["view"]["x"]
    reference = old["sources"].get("reference", x)
    added = {
        "warp": {"centre": 0 * one, "scale": one},
        "newcomer": None,
        "share": 0.0,
        "groups": None,
        "calibration": None,
    }
    kept = {key: value for key, value in old.items() if key != "calibration"}
    return kept | {"target": target | added, "time": None, "reference": reference}


def _field(old: dict[str, Any]) -> dict[str, Any]:
    """Format 2 kept no record of a column's spelling or span, and read instants on the clock of their own zone."""
    zone = old.get("zone") or None
    reading = {"kind": old["kind"], "levels": old.get("levels"), "span": [-math.inf, math.inf], "untyped": True}
    if old["kind"] == "date":
        reading |= {"instants": bool(zone), "zone": zone, "clock": zone or "UTC", "first_year": _FIRST_YEAR}
    field = {key: old[key] for key in ("name", "position", "outputs")} | {"cycles": old.get("cycles", [])}
    if "bag" in old:  # The word with id a, counting from 1, had the key a; a pair (a, b) had a·len(words) + b.
        words = ["", *old["bag"]["words"].split("\n")]
        terms = [f"{words[key // len(words)]} {words[key % len(words)]}".strip() for key in old["bag"]["keys"].tolist()]
        field["bag"] = {"terms": "\n".join(terms), "idf": old["bag"]["idf"]}
    return field | {"reading": reading}


def folder_record(layout: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By column, what a folder of format 2 or less kept in `columns.json` and not in its model."""
    if "stated" not in layout:
        return {}
    stated = layout["stated"]
    common = {
        "missing": stated["missing"],
        "decimal": {"point": ".", "comma": ","}.get(stated["decimal"]),
        "day_first": None if stated["dates"] is None else stated["dates"] == "day-first",
        "untyped": False,
    }
    by_kind: dict[str, Any] = {"date": {"instants": True, "zone": "UTC"}, "boolean": {"kind": "boolean"}}
    return {name: common | by_kind.get(kind, {}) for name, kind in layout["kinds"].items()}
