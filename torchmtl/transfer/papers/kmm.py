"""Kernel mean matching (Huang et al. 2007): source weights under which the inputs look like the target's."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from torchmtl.transfer.domains import Domains, Sample, unlabelled
from torchmtl.transfer.papers.similarity import KernelChoice, candidates

LARGEST_WEIGHT = 1000.0
_STEPS = 3000


def mean_matching_weights(choice: KernelChoice, source: Sample, data: Domains) -> Tensor:
    """β that minimises ½βᵀK_ssβ - cᵀβ, c = (m/n)K_st·1, subject to 0 ≤ β ≤ 1000 and |mean β - 1| ≤ 1 - 1/√m."""
    target = data.target + unlabelled(data.unlabelled)
    if not len(target):
        raise ValueError("Kernel mean matching needs target inputs. Pass X_target or X_unlabelled.")
    both = source + target
    (kernel,) = candidates(choice, source, [0.5**0.5])
    landmarks, projection = kernel.basis(both.x)
    of_source, of_target = (kernel.gram(landmarks, both.x).T @ projection).split([len(source), len(target)])
    total = source.weight.sum().item()
    slack = max(1 - total**-0.5, 0)
    goal = total * target.mean(of_target.T)
    return bounded_least_squares(of_source, goal, source.weight, (total * (1 - slack), total * (1 + slack)))


def reweighted(choice: KernelChoice, data: Domains) -> Sample:
    """The source rows with their weights multiplied by β. A floor far below any effect keeps every row."""
    source = data.source
    return replace(source, weight=source.weight * mean_matching_weights(choice, source, data).clamp_min(1e-10))


def bounded_least_squares(rows: Tensor, goal: Tensor, weight: Tensor, total: tuple[float, float]) -> Tensor:
    """Minimise ‖Σ w_i β_i rows_i - goal‖² over 0 ≤ β ≤ 1000 with Σ w_i β_i within `total`.

    Accelerated projected gradient descent from equal β. Where many β fit equally well it stays near the start; an
    active-set solver would put all the weight on a few rows.
    """
    step = 1 / torch.linalg.matrix_norm(rows * weight.sqrt()[:, None], 2).square().clamp_min(1e-300)
    beta = ahead = _project(torch.ones_like(weight), weight, total)
    for count in range(_STEPS):
        moved = _project(ahead - step * (rows @ ((weight * ahead) @ rows - goal)), weight, total)
        if (moved - beta).abs().max() < 1e-10:
            break
        beta, ahead = moved, moved + count / (count + 3) * (moved - beta)
    return beta


def _project(beta: Tensor, weight: Tensor, total: tuple[float, float]) -> Tensor:
    def mass(shift: float) -> float:
        return (weight @ (beta + shift).clamp(0, LARGEST_WEIGHT)).item()

    found, shift = mass(0.0), 0.0
    if not total[0] <= found <= total[1]:
        from scipy.optimize import brentq

        goal = min(max(found, total[0]), total[1])
        shift = brentq(lambda s: mass(s) - goal, -beta.max().item() - 1, LARGEST_WEIGHT - beta.min().item())
    return (beta + shift).clamp(0, LARGEST_WEIGHT)
