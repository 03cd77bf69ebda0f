"""Where each expert's matrices lie inside a fused [experts, rows, columns] parameter."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


@dataclass(frozen=True)
class ExpertMatrix:
    """One projection of one expert."""

    parameter: str  # the fused parameter, as transformers calls it
    index: int
    projection: str
    outputs: slice
    transposed: bool  # whether transformers holds an expert as [inputs, outputs]

    def view(self, expert: Tensor) -> Tensor:
        """Its part of `parameter[index]`, as [outputs, inputs]."""
        return (expert.T if self.transposed else expert)[self.outputs]

    def names(self, stored: str) -> list[str]:
        """What trainers call it. `stored` is a name under which the base stores these experts."""
        module = self.parameter.rpartition(".")[0]
        modules = (
            module,
            re.sub(r"(?<=\.experts)\..*", "", stored),
            module.replace(".mlp.", ".block_sparse_moe."),
        )
        endings = (
            f"{self.index}.{self.projection}",
            f"{self.index}.{MIXTRAL_NAMES.get(self.projection, self.projection)}",
            f"{self.projection}s.{self.index}",  # Unsloth's gpt-oss
        )
        return list(dict.fromkeys(f"{m}.{ending}.weight" for m in modules for ending in endings))


def expert_matrices(name: str, module: Any) -> Iterator[ExpertMatrix]:
    """The matrices in the parameter `name` of `module`, if the module declares its layout.

    A square expert fits either way round, so its shape is never taken as evidence.
    """
    attribute = name.rpartition(".")[2]
    llama4 = type(module).__name__ == "Llama4TextExperts"
    transposed = True if llama4 else getattr(module, "is_transposed", None)
    if transposed is None or attribute not in ("gate_up_proj", "up_proj", "down_proj"):
        return
    shape = getattr(module, attribute).shape
    projections = {attribute: slice(None)}
    if attribute == "gate_up_proj" and getattr(module, "is_concatenated", True):
        half = shape[2 if transposed else 1] // 2
        projections |= {"gate_proj": slice(half), "up_proj": slice(half, None)}
    elif attribute == "gate_up_proj":
        projections |= {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
    for index in range(shape[0]):
        for projection, outputs in projections.items():
            yield ExpertMatrix(name, index, projection, outputs, transposed)
