"""A Lightning Trainer for use inside someone else's program, which takes nothing from it and changes nothing in it."""

from __future__ import annotations

import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException


class GuestTrainer(Trainer):
    """A silent Trainer of one process. Build and run it inside `contained()`.

    Lightning reads defaults from variables named after the class, so `PL_TRAINER_*` do not reach a subclass.
    """

    def __init__(self, *, callbacks: Sequence[Callback] = (), **options: Any) -> None:
        super().__init__(
            plugins=[LightningEnvironment()],  # one process, even inside a cluster job
            default_root_dir=os.devnull,  # under SLURM, Lightning resumes from any checkpoint in this folder
            callbacks=[_KeepSigterm(), *callbacks],
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_autolog_hparams=False,
            **options,
        )


class _KeepSigterm(Callback):
    """Hands SIGTERM back to the program. Lightning's own handler would end the process with status 0."""

    def __init__(self) -> None:
        self.handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _restore(signal.SIGTERM, self.handler)

    on_test_start = on_train_start


@contextmanager
def contained() -> Iterator[None]:
    """Silence Lightning's notices, and let Ctrl-C and SIGTERM end a Trainer's run as they would any other code."""
    logs = {log: log.level for log in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric"))}
    handler = signal.getsignal(signal.SIGINT)
    for log in logs:
        log.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.")
            warnings.filterwarnings("ignore", message=".*LeafSpec")
            yield
    except SIGTERMException:  # it came before the handler was handed back
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise stop.__context__ from None
        raise
    finally:
        for log, level in logs.items():
            log.setLevel(level)
        _restore(signal.SIGINT, handler)  # after a Ctrl-C, Lightning ignores the next


def _restore(number: int, handler: Any) -> None:
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(number, handler)
