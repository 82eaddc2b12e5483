"""The `torchmtl` command. Nothing heavy is imported until the options have been checked."""

from __future__ import annotations

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from torchmtl.cli.options import COMMANDS, REMEDIES, parse
from torchmtl.data.errors import ReadError


def is_first_rank() -> bool:
    """Whether this process writes and prints. Under `torchrun`, only one does."""
    return os.environ.get("RANK", "0") == "0"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. A failure is one message on standard error."""
    before = signal.signal(signal.SIGTERM, _interrupt)  # So that drafts are cleared away.
    if isinstance(sys.stdout, io.TextIOWrapper):  # Redirected output on Windows cannot encode every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments is None:  # The process is ours. Looking for garbage among the imports' objects is a fifth of its time.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    try:
        command, options = parse(arguments)
        module = COMMANDS[command].module
        if module == "fitting" or is_first_rank():
            getattr(import_module(f"torchmtl.cli.{module}"), command)(options)
        sys.stdout.flush()
    except KeyboardInterrupt as stop:
        print("torchmtl: interrupted.", file=sys.stderr)
        return 128 + (stop.args[0] if stop.args else signal.SIGINT)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("TORCHMTL_TRACEBACK"):
            raise
        if is_first_rank() or not isinstance(error, ValueError):  # Bad input is the same on every rank.
            print(f"torchmtl: error: {_message(error)}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0


def _interrupt(number: int, frame: object) -> None:
    raise KeyboardInterrupt(number)


def _message(error: Exception) -> str:
    if isinstance(error, ReadError):
        return error.advice(REMEDIES)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else f"{error.strerror}."
    if isinstance(error, ValueError | OSError | ImportError | MemoryError):
        return str(error).replace("time=False", "--no-time") or "Out of memory."
    return f"{type(error).__name__}: {error} (Set TORCHMTL_TRACEBACK=1 to see where.)"
