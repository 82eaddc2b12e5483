"""GPyTorch base kernels by name, in float64."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from gpytorch import kernels

_KERNELS = {
    "rbf": kernels.RBFKernel,
    "matern12": partial(kernels.MaternKernel, nu=0.5),
    "matern32": partial(kernels.MaternKernel, nu=1.5),
    "matern52": partial(kernels.MaternKernel, nu=2.5),
    "linear": kernels.LinearKernel,
}


def base_kernel(name: str, lengthscale: Any = 1.0) -> kernels.Kernel:
    """A float64 kernel with its length-scale set exactly, which GPyTorch's constructors do not offer.

    Args:
        name: "rbf" (exp(-‖x-x'‖²/2ℓ²)), "matern12", "matern32", "matern52" or "linear" (x·x'/ℓ²).
        lengthscale: One number, or one per feature.
    """
    if name not in _KERNELS:
        raise ValueError(f"Unknown kernel {name!r}. Choose from {', '.join(_KERNELS)}, or pass a GPyTorch kernel.")
    scales = torch.as_tensor(lengthscale, dtype=torch.float64).detach().cpu().reshape(1, -1)
    if not (scales.isfinite() & (scales > 0)).all():
        raise ValueError(f"lengthscale must be finite and above 0, got {lengthscale}.")
    kernel = _KERNELS[name](ard_num_dims=scales.numel() if scales.numel() > 1 else None).double()
    if name == "linear":
        kernel.variance = scales**-2
    else:
        kernel.lengthscale = scales
    return kernel
