"""What every estimator shares: fitted state that moves between devices, nests in other modules and saves."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from torchmtl.migrate import upgrade

Fitted = TypeVar("Fitted")
Module = TypeVar("Module", bound=nn.Module)


class NotFittedError(ValueError):
    """The estimator was used before `fit`."""


class Estimator(nn.Module, Generic[Fitted]):
    """An `nn.Module` whose whole fit is one plain dictionary, the *state*.

    A subclass keeps each constructor argument in an attribute of the same name, ends `fit` with `_store(state)`,
    and defines `_build(state)`, which derives the objects that predictions use. The state holds detached tensors,
    numbers, strings, None, lists and dictionaries only, and is never edited. So a failed fit changes nothing, and
    `state_dict`, `load_state_dict`, `to(device)`, copying and saving need no more code. Its precision is fixed at
    `fit`: casting the module does not change it.
    """

    _anchor: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_anchor", torch.empty(0), persistent=False)
        self._state: dict[str, Any] | None = None
        self._built: list[Fitted] = []  # a list, so that modules in it are not registered as children

    def _build(self, state: dict[str, Any]) -> Fitted:
        raise NotImplementedError

    def _store(self, state: dict[str, Any] | None, fitted: Fitted | None = None) -> Self:
        """Replace the fit. Pass `fitted` if what `_build(state)` would give is already at hand."""
        self._state, self._built = state, [] if fitted is None else [fitted]
        return self

    @property
    def _fitted_state(self) -> dict[str, Any]:
        if self._state is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit first.")
        return self._state

    @property
    def _fitted(self) -> Fitted:
        if not self._built:
            with torch.inference_mode(False), torch.no_grad():
                self._built = [self._build(self._fitted_state)]
        return self._built[0]

    def contents(self) -> Fitted:
        """The fit as `_build` gives it, for other parts of torchmtl. It never changes; a new `fit` replaces it."""
        return self._fitted

    @property
    def is_fitted(self) -> bool:
        return self._state is not None

    @property
    def device(self) -> torch.device:
        """Where fits and predictions are computed, wherever their inputs are."""
        return self._anchor.device

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def extra_repr(self) -> str:
        return ", ".join(f"{k}={v!r}" for k, v in self.settings().items() if not isinstance(v, nn.Module | None))

    def get_extra_state(self) -> dict[str, Any] | None:
        return self._state

    def set_extra_state(self, state: dict[str, Any] | None) -> None:
        self._store(to_device(upgrade(state), self.device))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.device
        super()._apply(fn, recurse)
        return self if self.device == before else self._store(to_device(self._state, self.device))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_built": []}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes | {"_state": upgrade(attributes["_state"])})


def refuse_tracing() -> None:
    """A trace would keep this call's tasks and its way through the rows, and be wrong for others."""
    if torch.jit.is_tracing():
        raise RuntimeError("A torchmtl estimator cannot be traced. Ship it with torchmtl.save, or as a state_dict.")


def to_device(state: Any, device: torch.device | str) -> Any:
    """`state` with every tensor in it on `device`."""
    if isinstance(state, Tensor):
        return state.to(device)
    if isinstance(state, dict):
        return {key: to_device(value, device) for key, value in state.items()}
    return [to_device(value, device) for value in state] if isinstance(state, list | tuple) else state


def snapshot(module: nn.Module) -> dict[str, Any]:
    """A copy of a module's `state_dict` that later training does not change."""
    return dict(copy.deepcopy(module.state_dict()))


def frozen(module: Module, values: dict[str, Any]) -> Module:
    """A copy of `module` in evaluation mode that holds the `snapshot` `values` and takes no gradients."""
    twin = copy.deepcopy(module)
    twin.load_state_dict(copy.deepcopy(values), assign=True)
    return twin.requires_grad_(False).eval()
