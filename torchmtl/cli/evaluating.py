"""`torchmtl evaluate`."""

from __future__ import annotations

import textwrap
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from torchmtl.cli import folder, outputs, repeats
from torchmtl.cli.outputs import counted
from torchmtl.cli.queries import admit_new_tasks, read_query
from torchmtl.cli.saved import Saved
from torchmtl.data.names import listing


def evaluate(options: Namespace) -> None:
    """Print the model's errors on labelled rows that it has not seen, and with --out write them as a report."""
    out = Path(options.out) if options.out else None
    if out and (out / folder.MODEL).exists():
        raise ValueError(f"{out} holds a model, whose report would be replaced. Give --out a folder of its own.")
    if out:
        folder.check_usable(out)
    saved = Saved.open(options)
    query = read_query(saved, options, labelled=True)
    admit_new_tasks(query)
    report = query.ask("evaluate", **({"name": saved.to} if saved.to else {}))
    known = repeats.learned(saved.path)
    if repeats.beyond_chance(seen := repeats.repeated(query.fingerprints(), known), known):
        caution = f"The model has learned from {seen.sum():,} of these rows, so its errors on new rows will be larger."
        report = replace(report, notes=[caution, *report.notes])
    target, updates = query.named["target"], saved.layout.get("updates", 0)
    model = str(saved.path) + f", after {counted(updates, 'update')}," * bool(updates)
    heading = f"The model in {model} predicting {target!r} in {listing(options.tables, 5)}."
    heading = textwrap.fill(heading, 110, break_long_words=False, break_on_hyphens=False) + "\n"
    if out:
        with outputs.writing_folder(out) as draft, outputs.events(draft) as logger:
            outputs.write_report(report, draft, logger, heading, {"target": target, "updates": updates})
    print(f"{heading}\n{report}" + (f"\n\n{outputs.describe_report(out)}" if out else ""))
