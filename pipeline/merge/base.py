"""The base's tensors under both of their names: as stored, and as transformers calls them."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Transpose

from pipeline.checkpoint import values
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.loading import Model, runtime_names
from pipeline.checkpoint.tensors import Shape
from pipeline.errors import BadInput
from pipeline.merge.experts import ExpertMatrix, expert_matrices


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

    def module_of(self, parameter: str) -> Any:
        return self.model.get_submodule(parameter.rpartition(".")[0])

    def is_fused(self, name: str) -> bool:
        """Whether `name` is a parameter that holds one matrix for each expert."""
        return name in self.parameters and self.parameters[name].ndim == 3 and "conv" not in name

    @cached_property
    def experts(self) -> dict[str, ExpertMatrix]:
        """Each expert's matrices, by stored name. Those that are stored fused are given a name."""
        found = {}
        for name in filter(self.is_fused, self.pieces):
            pieces = self.pieces[name]
            for matrix in expert_matrices(name, self.module_of(name)):
                names = matrix.names(pieces[0])
                if len(self.shape(pieces[0])) == 3:
                    found[names[0]] = matrix
                elif stored := next((n for n in names if n in self.runtime), None):
                    found[stored] = matrix
        return found

    @cached_property
    def _transposed_on_load(self) -> list[str]:
        return [
            pattern
            for converter in get_model_conversion_mapping(self.model)
            if [type(step) for step in getattr(converter, "operations", ())] == [Transpose]
            for pattern in converter.target_patterns
        ]

    def may_be_stored_transposed(self, name: str) -> bool:
        """Whether the family's checkpoints exist with this fused parameter both ways round."""
        return any(re.search(pattern, name) for pattern in self._transposed_on_load)

    def is_stored_transposed(self, name: str) -> bool:
        """Whether the file holds each expert of a fused parameter transposed."""
        if not self.may_be_stored_transposed(name):
            return False
        module = name.rpartition(".")[0]
        swapped = [
            other
            for other in filter(self.is_fused, self.pieces)
            if other.startswith(f"{module}.")
            and self.shape(self.pieces[other][0]) != tuple(self.parameters[other].shape)
        ]
        if swapped and name not in swapped:
            raise BadInput(
                f"{self.checkpoint.folder} stores its experts transposed, but those in {name} are "
                "square, and transformers loads square ones without transposing them. Training saw "
                "other weights than the file means, so no merge can be right. Transpose all the "
                "base's experts into transformers' layout, and train on that copy."
            )
        return bool(swapped)

    def source(self, stored: str) -> str:
        return stored if stored in self.checkpoint.tensors else self.embedding

    def shape(self, name: str) -> Shape:
        if name in self.runtime:
            return self.checkpoint.tensors[self.source(name)].shape
        if name in self.parameters:
            return tuple(self.parameters[name].shape)
        matrix = self.experts[name]
        return tuple(matrix.view(self.parameters[matrix.parameter][0]).shape)

    def is_transposed(self, stored: str) -> bool:
        """Embeddings and GPT-2's Conv1D hold a row for each input, whatever the adapter says."""
        name = self.runtime.get(stored)
        if name is None or name not in self.parameters:
            return False
        module = self.module_of(name)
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
        for name, matrix in self.experts.items():
            for spelling in matrix.names(self.pieces[matrix.parameter][0]):
                known.setdefault(spelling, name)
        # peft wraps a module once for each targeted parameter, the first of them innermost.
        for module, names in fused.items():
            for depth, name in enumerate(reversed(names)):
                known[f"{module}{'.base_layer' * depth}.weight"] = name
        return known


def is_targeted(name: str, targets: list[str] | None) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets or ())
