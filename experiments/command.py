"""The command line: configs, overrides, and each run's wall time."""

from __future__ import annotations

import argparse
import re
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

_OVERRIDE = re.compile(r"[\w.-]+=")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m experiments",
        usage="%(prog)s CONFIG... [KEY=VALUE ...] [--data DIR] [--out DIR]",
        description="Run experiments. The same command resumes one that was interrupted.",
        epilog="example: python -m experiments configs/ijcai16_fig2.yaml repeats=5 'tasks=[2,5]'",
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs="+", metavar="CONFIG", help="YAML files, and KEY=VALUE to override their keys")
    parser.add_argument("--data", metavar="DIR", help="read public data sets from this folder instead of downloading")
    parser.add_argument("--out", metavar="DIR", type=Path, default="runs", help="write to DIR/NAME (default: runs)")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    options = _parser().parse_intermixed_args(arguments)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run_all(options)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        return 130
    except (ValueError, OSError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0


def _run_all(options: argparse.Namespace) -> None:
    overrides = [word for word in options.words if _OVERRIDE.match(word)]
    paths = [Path(word) for word in options.words if word not in overrides]
    if not paths or len({path.stem for path in paths}) < len(paths):
        raise ValueError("Name one or more configs, such as configs/jura.yaml, with different file names.")

    from experiments.config import load
    from experiments.running import check_folder, run

    studies = {options.out / path.stem: load(path, overrides, options.data) for path in paths}
    for folder, study in studies.items():
        check_folder(folder, study)
    seconds = {}
    for folder, study in studies.items():
        start = time.perf_counter()
        claims = run(study, folder)
        seconds[folder.name] = time.perf_counter() - start
        print(f"\n{folder.name}: {study.title}\nData: {study.origin}\nResults are in {folder}")
        for claim in claims:
            print(f"  {claim.verdict:8}{claim.says}: {claim.evidence}")
    print("\nWall time")
    for name, value in [*seconds.items(), ("total", sum(seconds.values()))]:
        print(f"{value:8.1f} s  {name}")
