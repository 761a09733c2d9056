"""Muon for convolution kernels (Jordan et al., 2024). PyTorch's own accepts only matrices."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
MOMENTUM = 0.95


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update is orthogonalised, with a kernel as one row per output channel."""

    def __init__(self, kernels: Iterable[Tensor], learning_rate: float, weight_decay: float) -> None:
        by_shape = groupby(sorted(kernels, key=lambda kernel: kernel.shape), key=lambda kernel: kernel.shape)
        groups = [{"params": list(group)} for _, group in by_shape]
        super().__init__(groups, {"lr": learning_rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            kernels = group["params"]
            gradients = torch.stack([kernel.grad for kernel in kernels]).flatten(2)
            state = self.state[kernels[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            updates = orthogonalise_matrices(
                gradients.lerp(state["momentum"].lerp_(gradients, 1 - MOMENTUM), MOMENTUM)
            )
            for kernel, update in zip(kernels, updates, strict=True):
                kernel.mul_(1 - group["lr"] * group["weight_decay"])
                kernel.sub_(update.view(kernel.shape), alpha=group["lr"])


def orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of each matrix of a batch close to 1."""
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices
