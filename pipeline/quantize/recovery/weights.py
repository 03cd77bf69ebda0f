"""Stored weights in a form that can be trained, and that computes with what will be stored."""

from typing import Any

import torch
from torch import Tensor, nn

from pipeline.checkpoint.packing import Quantized


def rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest numbers of `dtype`, in 32 bits, with the gradient passed straight through."""
    return value.detach().to(dtype).float() + (value - value.detach())


class _Dequantize(torch.autograd.Function):
    """levels x scales. It keeps only the 8-bit levels, and sums the gradient in 32 bits."""

    @staticmethod
    def forward(context: Any, levels: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        context.save_for_backward(levels)
        return (levels * scales.to(dtype)).flatten(1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        (levels,) = context.saved_tensors
        products = gradient.reshape(levels.shape) * levels
        return None, products.sum(-1, keepdim=True, dtype=torch.float32), None


class QuantizedWeight(nn.Module):
    """A parametrization of a 4-bit matrix: (integers - zeros) x scales x factors."""

    def __init__(self, layer: Quantized, dtype: torch.dtype) -> None:
        super().__init__()
        assert layer.zeros is not None
        self.dtype, self.scale_dtype = dtype, layer.scales.dtype
        self.first_scales = layer.scales.float().contiguous()[..., None]
        integers = layer.values.contiguous().to(torch.int8).view(*layer.scales.shape, -1)
        self.levels = integers - layer.zeros.to(torch.int8)[..., None]
        self.log_factors = nn.Parameter(torch.zeros_like(self.first_scales))

    def _scales(self) -> Tensor:
        return rounded(self.first_scales * self.log_factors.exp(), self.scale_dtype)

    def forward(self, _: Tensor) -> Tensor:
        weight: Tensor = _Dequantize.apply(self.levels, self._scales(), self.dtype)  # type: ignore[no-untyped-call]
        return weight

    @torch.no_grad()
    def stored_scales(self) -> Tensor:
        return self._scales()[..., 0].to(self.scale_dtype)


class NormWeight(nn.Module):
    """A parametrization of a norm's weights, which change in proportion to their effect."""

    def __init__(self, stored: Tensor, offset: float) -> None:
        """`offset` is what the norm adds to its weights, which is 1 in Gemma."""
        super().__init__()
        self.stored_dtype, self.first = stored.dtype, stored.float()
        self.effect = self.first + offset
        self.changes = nn.Parameter(torch.zeros_like(self.first))

    def forward(self, original: Tensor) -> Tensor:
        return rounded(self.first + self.changes * self.effect, self.stored_dtype).to(
            original.dtype
        )

    @torch.no_grad()
    def stored(self) -> Tensor:
        return self.forward(self.first).to(self.stored_dtype)
