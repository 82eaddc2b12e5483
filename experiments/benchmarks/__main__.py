"""Run the product beside its peers, and print time, peak memory and error."""

import argparse
import os
import sys
from pathlib import Path

import pandas as pd

from experiments.benchmarks.suites import Suites

parser = argparse.ArgumentParser(prog="python -m experiments.benchmarks", description=__doc__)
parser.add_argument("folder", type=Path, help="holds data/ and reference/")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"by default, all of: {', '.join(Suites.NAMES)}")
options = parser.parse_args()
if unknown := set(options.suites) - set(Suites.NAMES):
    parser.error(f"unknown suite {', '.join(sorted(unknown))}; choose from {', '.join(Suites.NAMES)}")
if not (options.folder / "reference" / "cases.py").is_file():
    parser.error(f"{options.folder} has no reference/cases.py")
for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they slow the peers, which run in child processes
    os.environ.pop(name, None)

sys.dont_write_bytecode = True
suites = Suites(options.folder)
for name in options.suites or Suites.NAMES:
    table = pd.DataFrame(getattr(suites, name)())
    print(f"\n{name}\n{table.to_string(index=False, na_rep='', float_format='{:.4g}'.format)}", flush=True)
