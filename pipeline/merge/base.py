"""The base's tensors under both of their names: as stored, and as transformers calls them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from pipeline.checkpoint import values
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.loading import Model, runtime_names
from pipeline.checkpoint.tensors import Shape
from pipeline.errors import BadInput


@dataclass(frozen=True)
class Base:
    checkpoint: Checkpoint
    model: Model  # without weights

    @cached_property
    def parameters(self) -> dict[str, Any]:
        return dict(self.model.named_parameters(remove_duplicate=False))

    @cached_property
    def runtime(self) -> dict[str, str]:
        """Stored name to runtime name, with a name for a tied head that isn't stored."""
        names = runtime_names(self.model, list(self.checkpoint.tensors))
        head = self._name_of(self.model.get_output_embeddings())
        if head not in names.values():
            embedding = self._name_of(self.model.get_input_embeddings())
            stored = next((name for name in names if names[name] == embedding), None)
            if stored is None or self.parameters[head] is not self.parameters[embedding]:
                missing = head if stored else embedding
                raise BadInput(f"{self.checkpoint.folder} lacks {missing}. Run `tuneship check`.")
            beside = stored.replace("model.embed_tokens.", "lm_head.")
            names[beside if runtime_names(self.model, [beside])[beside] == head else head] = head
        return names

    def _name_of(self, module: Any) -> str:
        return next(f"{name}.weight" for name, m in self.model.named_modules() if m is module)

    @cached_property
    def pieces(self) -> dict[str, list[str]]:
        """Runtime name to stored names: several, for experts that transformers fuses."""
        pieces: dict[str, list[str]] = {}
        for stored, name in self.runtime.items():
            pieces.setdefault(name, []).append(stored)
        return pieces

    @cached_property
    def embedding(self) -> str:
        return self.pieces[self._name_of(self.model.get_input_embeddings())][0]

    @cached_property
    def head(self) -> str:
        return self.pieces[self._name_of(self.model.get_output_embeddings())][0]

    @cached_property
    def tied(self) -> bool:
        """A stored head that differs wins over the config, as in transformers and vLLM."""
        embedding, head = (self.runtime[name] for name in (self.embedding, self.head))
        if self.parameters[embedding] is not self.parameters[head]:
            return False
        slots = self.checkpoint.tensors
        return self.head not in slots or torch.equal(
            values.read(slots[self.head]), values.read(slots[self.embedding])
        )

    def source(self, stored: str) -> str:
        return stored if stored in self.checkpoint.tensors else self.embedding

    def shape(self, name: str) -> Shape:
        if name in self.runtime:
            return self.checkpoint.tensors[self.source(name)].shape
        return tuple(self.parameters[name].shape)

    def is_transposed(self, stored: str) -> bool:
        """Embeddings and GPT-2's Conv1D hold a row for each input, whatever the adapter says."""
        name = self.runtime[stored]
        if name not in self.parameters:
            return False
        module = self.model.get_submodule(name.rpartition(".")[0])
        return isinstance(module, torch.nn.Embedding) or type(module).__name__ == "Conv1D"

    def names(self, target_parameters: list[str]) -> dict[str, str]:
        """Every name that an adapter may use, to a stored name, or a fused parameter's own."""
        known = {stored: stored for stored in self.runtime}
        fused: dict[str, list[str]] = {}
        for name, parameter in self.parameters.items():
            pieces = self.pieces.get(name, [])
            if len(pieces) == 1 and self.shape(pieces[0]) == tuple(parameter.shape):
                known[name] = pieces[0]
            if parameter.ndim == 3 and is_targeted(name, target_parameters):
                fused.setdefault(name.rpartition(".")[0], []).append(name)
        # peft wraps a module once for each targeted parameter, the first of them innermost.
        for module, names in fused.items():
            for depth, name in enumerate(reversed(names)):
                known[f"{module}{'.base_layer' * depth}.weight"] = name
        return known


def is_targeted(name: str, targets: list[str] | None) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets or ())
