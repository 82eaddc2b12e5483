"""Reports made from random residuals."""

import torch

from torchmtl.report import Correlations, Curve, Curves, Report, Residuals

AWKWARD = ["北京", "a/b", "a%2Fb", r"$\oops{$", "<b>x</b>|*y*", "two\nlines", 7]


def residuals(rows, seed=0):
    y, fitted, held_out, alone = torch.randn(4, rows, generator=torch.Generator().manual_seed(seed)).double()
    return Residuals(y, 0.1 * fitted, 0.3 * held_out, alone)


def full_report(names, rows=20):
    task, grid = torch.arange(rows * len(names)) % len(names), torch.linspace(0, 1, 5)
    return Report.of_tasks(
        residuals(len(task)),
        task,
        names,
        correlations=Correlations(names, torch.eye(len(names))),
        source_weights={names[0]: 0.75, names[1]: 0.25},
        curves=Curves(names[0], grid, [Curve(name, grid, grid - 1, grid + 1, grid, grid) for name in names[:4]]),
        notes=["Column 'id' was ignored."],
    )
