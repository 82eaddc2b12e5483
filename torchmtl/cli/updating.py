"""`torchmtl update`."""

from __future__ import annotations

import datetime
import json
import shlex
import shutil
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from torchmtl.cli import folder, repeats
from torchmtl.cli.inputs import FILE
from torchmtl.cli.options import READING, as_yaml
from torchmtl.cli.outputs import counted, note, writing_folder
from torchmtl.cli.queries import Query, read_query
from torchmtl.cli.saved import ROLES, Saved, save, tasks_entries
from torchmtl.cli.spelling import near_spellings
from torchmtl.data.names import listing, words

_PREFACE = f"""\
The model has been updated. The report, plots and events in {folder.AT_FIT}/ are of the model as it was fitted.
For its errors now, run torchmtl evaluate on rows that it has not learned from.
"""


def update(options: Namespace) -> None:
    """Add labelled rows to a folder's model, without tuning it again."""
    out = Path(options.out or options.model)
    in_place = out.resolve() == Path(options.model).resolve()
    if not in_place:
        folder.check_usable(out)
    saved = Saved.open(options)
    query, known = read_query(saved, options, labelled=True), repeats.learned(saved.path)
    unmarked = _unmarked_tables(saved, options)
    _settle_repeats(query, known, options.repeats)
    if not query.used.any():
        if not in_place:
            raise ValueError(f"The model in {saved.path} has all these rows, so there is nothing to write to {out}.")
        print(f"The model in {out} has all these rows, and stays as it is.")
        return
    new = query.new_labels()
    if options.new_tasks != "accept":
        _refuse_near_spellings(query, new)
    outliers, due = len(saved.model.outliers_), _learn(query)
    lines = [f"Added {counted(query.used.sum(), 'row')} from {listing(options.tables)}."]
    if (outliers := len(saved.model.outliers_) - outliers) > 0:
        lines.append(f"Set aside as gross errors: {outliers:,} of them.")
    lines += [f"New in {name or 'task'!r}: {listing(labels)}." for name, labels in new.items() if labels]
    if earlier := [path.parent.name for path in sorted(out.glob("*/report.json")) if path.parent.name != folder.AT_FIT]:
        lines.append(f"The reports in {listing(earlier)} are from before this update.")
    layout: dict[str, Any] = {role: query.named.get(role) for role in ROLES} | {"unmarked": unmarked} | saved.layout
    layout |= tasks_entries({name: [*labels, *new[name]] for name, labels in saved.tasks.items()})
    with writing_folder(out, updating=in_place) as draft:
        _carry_over(saved.path, draft)
        save(draft, saved.model, layout | {"updates": layout.get("updates", 0) + 1})
        np.save(draft / folder.ROWS, np.concatenate([known, query.fingerprints()]))
        refit = _write_config(saved, options, out, draft)
        with (draft / folder.UPDATES).open("a", encoding="utf-8") as log:
            stamp = datetime.datetime.now().astimezone().isoformat(" ", "seconds")
            print(_PREFACE * (not log.tell()), stamp, *lines, *([due] if due else []), sep="\n", file=log)
        if in_place and json.loads((out / folder.COLUMNS).read_bytes()) != saved.layout:
            raise ValueError(f"Another command changed {out} meanwhile, so this one has not. Run it again.")
    print(*lines, f"Model:        {out}", sep="\n")
    if (out / folder.AT_FIT).is_dir():
        print(f"Report:       {out / folder.AT_FIT} (as at the fit; torchmtl evaluate measures the model as it is now)")
    if due:
        note(f"{due}\nTo fit afresh: {refit}")


def _unmarked_tables(saved: Saved, options: Namespace) -> list[str]:
    """The tables of a fit of an earlier format, which left no fingerprints. They are known by their paths alone."""
    if "readings" in saved.layout:
        return []
    tables = saved.layout.get("unmarked", saved.config.get("tables", []))
    if options.repeats != "add" and (again := [path for path in _resolved(options.tables) if path in tables]):
        raise ValueError(f"The model was fitted on {again[0]}. If that now holds only new rows, add --repeats add.")
    note("This model was fitted by an earlier version, so any rows that repeat those of the fit count again.")
    return tables


def _settle_repeats(query: Query, known: np.ndarray, choice: str | None) -> None:
    """Rows that the model has already are added again only on request, or if chance explains them."""
    seen = repeats.repeated(query.fingerprints(), known)
    if not seen.any():
        return
    found = f"The model already has {seen.sum():,} of these {counted(len(seen), 'row')}"
    if choice is None and repeats.beyond_chance(seen, known):
        raise ValueError(
            f"{found}, so nothing was changed. To add only the others, give --repeats skip; if they are new "
            "measurements with the same values, --repeats add."
        )
    note(f"{found}. They are {'passed over' if choice == 'skip' else 'taken for new measurements'}.")
    if choice == "skip":
        query.used[np.flatnonzero(query.used)[seen]] = False


def _refuse_near_spellings(query: Query, new: dict[str, list[str]]) -> None:
    """A mistyped label would stay in the model as a task of its own."""
    for name, labels in new.items():
        near = near_spellings(labels, known := query.saved.tasks[name])
        if name == FILE:  # lyon_week2.csv is most likely more of lyon.csv
            near |= {label: other for label in labels for other in known if f" {words(other)} " in f" {words(label)} "}
        for label, other in near.items():
            remedy = f"{'Correct it' if name else 'Give --label'} or, if it is another task, add --new-tasks accept"
            raise query.refuse(name, label, f"is new, and spelt much like {other!r}. {remedy}")


def _learn(query: Query) -> str | None:
    """Update the model, and return the reason why a fresh fit is due, if one is."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        due = query.ask("update").refit_due_
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        if not (due and due in message):
            note(message)
    return due


def _carry_over(source: Path, draft: Path) -> None:
    """Copy what the update does not write anew. What describes the model as it was fitted goes to `AT_FIT`."""
    names = folder.run_files(source)
    updated = Path(folder.UPDATES) in names
    for name in names - set(map(Path, (folder.MANIFEST, folder.MODEL, folder.COLUMNS, folder.ROWS))):
        copy = draft / name if updated else draft / folder.AT_FIT / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source / name, copy)


def _write_config(saved: Saved, options: Namespace, out: Path, draft: Path) -> str:
    """Write a config for a fresh fit on all the rows, and return the command that runs it.

    It names no tables unless the earlier ones and these, all read alike, hold each row once.
    """
    command = f"torchmtl {'transfer' if saved.to else 'fit'}"
    if not saved.config:
        return f"{command}, with all your tables"
    before, added = saved.config.get("tables", []), _resolved(options.tables)
    special = any(getattr(options, name) for name in ("label", *ROLES, *(option.name for option in READING)))
    whole = before and not special and options.repeats != "skip" and set(before).isdisjoint(added)
    config = Namespace(**saved.config | {"tables": [*before, *added] if whole else [], "out": out})
    comment = f"# Name the tables that hold all the rows, each once. {folder.UPDATES} lists those of the updates.\n"
    (draft / folder.CONFIG).write_text(comment * (not whole) + as_yaml(config), "utf-8")
    return f"{command}{' TABLE...' * (not whole)} --config {shlex.quote(str(out / folder.CONFIG))}"


def _resolved(tables: list[str]) -> list[str]:
    return [str(Path(path).resolve()) for path in tables]
