"""GPTQ's Hessians, at the speed of the GPU's 16-bit matrix units."""

from contextlib import AbstractContextManager
from unittest.mock import patch

import torch
from llmcompressor.modifiers.gptq import base, helpers
from torch import Tensor


def _accumulate(
    inputs: Tensor, module: torch.nn.Module, hessian: Tensor, count: Tensor
) -> tuple[Tensor, Tensor]:
    if inputs.dtype == torch.float32 or not isinstance(module, torch.nn.Linear):
        return helpers.accumulate_hessian(inputs, module, hessian, count)  # type: ignore[no-any-return]
    rows = inputs.to(hessian.device).reshape(-1, inputs.shape[-1])
    hessian.add_(torch.mm(rows.T, rows, out_dtype=torch.float32), alpha=2)
    return hessian, count.add_(len(inputs) if inputs.ndim > 2 else 1)


def half_precision_hessians() -> AbstractContextManager[object]:
    """The activations have 16 bits already, so this loses nothing: the sums stay in 32."""
    return patch.object(base, "accumulate_hessian", _accumulate)
