"""`torchmtl suggest`."""

from __future__ import annotations

from argparse import Namespace

import numpy as np
import torch

from torchmtl.cli.inputs import FILE
from torchmtl.cli.outputs import beside, check_file, counted, write_rows
from torchmtl.cli.queries import admit_new_tasks, read_query
from torchmtl.cli.saved import Saved


@torch.no_grad()
def suggest(options: Namespace) -> None:
    """Write the rows that are most worth measuring, best first and as they were."""
    if not str(options.count).isdecimal() or not (count := int(options.count)):
        raise ValueError(f"--count must be a whole number, 1 or more; got {options.count}.")
    check_file(options)
    query = read_query(Saved.open(options), options)
    if count > len(pool := np.flatnonzero(query.used)):
        raise ValueError(f"--count is {count:,}, but there are only {counted(len(pool), 'row')} to choose from.")
    admit_new_tasks(query)
    chosen = query.cells().iloc[pool[query.ask("suggest", count=count).cpu().numpy()]]
    if FILE in query.tasks and len(query.tables) > 1:  # Nothing else would say where a row is from.
        chosen = beside(chosen, query.tasks.set_axis(["task"], axis=1))
    write_rows(chosen, options.out, f"{counted(count, 'row')}, best first,")
