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
    return added | {key: upgrade(value) for key, value in state.items()}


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
