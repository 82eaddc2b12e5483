"""The command line: which benchmark runs, and what is said when it cannot."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

PROGRAM = "python -m experiments.benchmarks"


class Command(NamedTuple):
    """`module` has `add_arguments(parser)`, and `run(options)`, which returns the exit status."""

    module: str
    extra: str = "benchmarks"


SUITES = Command("suites")
COMMANDS = {
    "arena": Command("arena.command", "arena"),
    "calibration": Command("calibration"),
    "levels": Command("arena.levels", "arena"),
    "living": Command("arena.living", "arena"),
    "newcomers": Command("arena.newcomers", "arena"),
    "transfer_accuracy": Command("transfer_accuracy"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that the first word names, or else the suites, and return the exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    name = words.pop(0) if words and words[0] in COMMANDS else ""
    command = COMMANDS.get(name, SUITES)
    try:
        module = import_module(f"experiments.benchmarks.{command.module}")
        parser = argparse.ArgumentParser(
            prog=f"{PROGRAM} {name}".strip(),
            description=module.__doc__,
            epilog=None if name else f"In place of the suites, with a --help of their own: {', '.join(COMMANDS)}.",
            allow_abbrev=False,
        )
        module.add_arguments(parser)
        return module.run(parser.parse_intermixed_args(words))
    except KeyboardInterrupt:
        print("Interrupted. The peers' finished scores stay in the cache.", file=sys.stderr)
        return 130
    except ModuleNotFoundError as error:
        wanted = "adapt" if error.name == "adapt" else f'".[{command.extra}]"'  # ADAPT brings TensorFlow: in no extra
        print(f"error: {error.name} is not installed. In the clone, run: pip install {wanted}", file=sys.stderr)
    except (ValueError, OSError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
    return 1
