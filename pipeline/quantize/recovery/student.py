"""An artifact as a model that can be trained, and written back in the same layout."""

import inspect
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization
from torch.utils.checkpoint import checkpoint

from pipeline.checkpoint import values
from pipeline.checkpoint.compute import Compute
from pipeline.checkpoint.folder import Checkpoint, copy_into
from pipeline.checkpoint.layout import TOWER, Layout, quantized_layers, read_layout
from pipeline.checkpoint.loading import Model, decoder_layers, device_for, load_model, runtime_names
from pipeline.checkpoint.packing import Quantized, read_layer
from pipeline.errors import BadInput
from pipeline.quantize.recovery.memory import MemoryPlan
from pipeline.quantize.recovery.settings import Settings
from pipeline.quantize.recovery.weights import NormWeight, QuantizedWeight

SAMPLED_ROWS = slice(1, None, 61)


@dataclass(frozen=True)
class Student:
    model: Model
    files: Checkpoint
    layout: Layout
    matrices: dict[str, QuantizedWeight]  # by the stored module's name
    norms: dict[str, NormWeight]  # by the stored tensor's name

    @property
    def device(self) -> torch.device:
        device: torch.device = self.model.get_input_embeddings().weight.device
        return device

    def save(self, out: Path) -> None:
        """Copy the artifact and overwrite what was trained, so names, shapes and types stay."""
        out.mkdir(exist_ok=True)
        copy_into(out, self.files.files)
        slots = Checkpoint(out).tensors

        def overwrite(name: str, tensor: Tensor) -> None:
            assert tensor.shape == slots[name].shape
            values.write(slots[name], tensor.contiguous().cpu())

        for module, matrix in self.matrices.items():
            if self.layout.container == "compressed-tensors":
                overwrite(f"{module}.weight_scale", matrix.stored_scales())
            else:
                overwrite(f"{module}.scales", matrix.stored_scales().T)
        for name, norm in self.norms.items():
            overwrite(name, norm.stored())


def _has_plain_groups(layer: Quantized, layout: Layout) -> bool:
    """Whether the groups are of one size, and each is a run of neighbouring inputs."""
    in_order = layer.groups is None or bool((layer.groups.diff() >= 0).all())
    return in_order and layer.values.shape[1] % max(1, layout.group_size) == 0


def _norm_offset(module: nn.Module) -> float | None:
    """What a norm adds to its weights. None for any other module, and for a gated norm."""
    weight = getattr(module, "weight", None)
    is_norm = "Norm" in type(module).__name__ and weight is not None and weight.ndim == 1
    if weight is None or not is_norm or len(inspect.signature(module.forward).parameters) != 1:
        return None
    probe = torch.linspace(-1, 1, len(weight), dtype=weight.dtype, device=weight.device)[None, None]
    zeroed = partial(torch.func.functional_call, module, {"weight": torch.zeros_like(weight)})
    return 0.0 if torch.equal(zeroed(probe), zeroed(-probe)) else 1.0


def load_student(artifact: Path, plan: MemoryPlan, settings: Settings, compute: Compute) -> Student:
    """What transformers rearranges as it loads, such as fused experts, is left as it is."""
    files, device = Checkpoint(artifact), device_for(compute)
    layout = read_layout(files.config)
    assert layout
    model, layers = load_model(artifact, compute), quantized_layers(files.tensors)
    modules = {f"{name}.weight": module for name, module in model.named_modules()}
    names = runtime_names(model, [*files.tensors, *(f"{module}.weight" for module in layers)])
    student, dtype = Student(model, files, layout, {}, {}), model.dtype

    for stored, parts in layers.items():
        if not isinstance(linear := modules.get(names[f"{stored}.weight"]), nn.Linear):
            continue
        read = {part: values.read(files.tensors[f"{stored}.{part}"]).to(device) for part in parts}
        layer = read_layer(read, layout)
        if layer.values.shape != linear.weight.shape or not _has_plain_groups(layer, layout):
            continue
        matrix = QuantizedWeight(layer, dtype)
        loaded = linear.weight[SAMPLED_ROWS].to(device)
        if not torch.allclose(matrix(loaded)[SAMPLED_ROWS], loaded, rtol=0.02, atol=1e-6):
            continue
        linear.weight = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
        register_parametrization(linear, "weight", matrix, unsafe=True)
        student.matrices[stored] = matrix
    if not student.matrices:
        raise BadInput(f"{artifact} has no 4-bit linear layer that recovery can train.")
    model.to(device)

    for stored, slot in files.tensors.items():
        module = modules.get(names[stored])
        if module is None or not settings.norm_rate or TOWER.fullmatch(stored):
            continue
        if len(slot.shape) == 1 and (offset := _norm_offset(module)) is not None:
            weight = values.read(slot).to(device)
            if torch.equal(weight.to(module.weight.dtype), module.weight):
                student.norms[stored] = NormWeight(weight, offset)
                register_parametrization(module, "weight", student.norms[stored])

    if plan.checkpointing:  # transformers' own needs training mode, which turns dropout on
        for block in decoder_layers(model):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return student
