"""`torchmtl explain`."""

from __future__ import annotations

from argparse import Namespace
from contextlib import ExitStack

import numpy as np
import torch

from torchmtl.cli.outputs import beside, check_file, counted, note, write_rows
from torchmtl.cli.queries import admit_new_tasks, read_query
from torchmtl.cli.saved import Saved
from torchmtl.files import replacing


@torch.no_grad()
def explain(options: Namespace) -> None:
    """Write every input row, followed by its prediction and the parts that add up to it."""
    check_file(options)
    check_file(options, "plot", "png")
    query = read_query(Saved.open(options), options)
    admit_new_tasks(query)
    parts = query.ask("explain").set_axis(np.flatnonzero(query.used))
    results = parts.set_axis(["baseline", *(f"effect_{name}" for name in parts.columns[1:])], axis=1)
    results.insert(0, "prediction", parts.sum(axis=1))
    with ExitStack() as files:  # The plot is kept only once the rows have been written.
        if options.plot:
            from torchmtl.report.plots import draw_explanation

            rows = np.concatenate([table.cells.index for table in query.tables])[query.used]
            draw_explanation(parts.set_axis(rows)).savefig(files.enter_context(replacing(options.plot)), format="png")
        write_rows(beside(query.cells(), results), options.out, counted(len(query.used), "row"))
    if options.plot:
        note(f"Wrote the plot to {options.plot}.")
