"""Stored tensors compared with the model that transformers builds from the config.

The model is built on the meta device, so it takes no memory. This module imports torch, and is
itself imported only for a folder with weights.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.loading import Model, auto_class, hf_config
from pipeline.checkpoint.tensors import Shape
from pipeline.checks.tensor_names import (
    LAYER,
    OPTIONAL,
    SPLIT_EXPERT,
    mtp_tensors,
    unquantized_names,
)


@dataclass(frozen=True)
class NameComparison:
    missing: list[str]  # by the names that transformers gives them
    unexpected: list[str]  # by their stored names
    shapes: dict[str, Shape]  # what is expected of the tensors that load as they are stored


def _model_class(name: str, config: Any) -> Any:
    """The class of that name, if transformers has one for this kind of config."""
    found = getattr(transformers, name, None)
    return found if getattr(found, "config_class", None) is type(config) else None


def _any_of(patterns: Iterable[str] | None, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


class Architecture:
    """The tensors that one config calls for. The model's own code is never run."""

    def __init__(self, files: Checkpoint, class_names: list[str]) -> None:
        self.config = files.config
        config = hf_config(files, trust=False)
        named = next(filter(None, (_model_class(name, config) for name in class_names)), None)
        with torch.device("meta"):
            self.model: Model = (
                named._from_config(config)
                if named
                else auto_class(files, config).from_config(config, trust_remote_code=False)
            )
        self.is_named_in_config = named is not None
        self.expected = self.model.state_dict()
        self.buffers = {name for name, _ in self.model.named_buffers()}
        transforms = get_model_conversion_mapping(self.model)
        self.renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
        self.converters = [one for one in transforms if isinstance(one, WeightConverter)]
        self.converter_of = {p: one for one in self.converters for p in one.source_patterns}

    @property
    def name(self) -> str:
        return type(self.model).__name__

    def _rename(self, name: str) -> tuple[str, str | None]:
        """Its name once loaded, and the pattern of the conversion that it goes through, if any."""
        prefix = self.model.base_model_prefix
        renamed = rename_source_key(name, self.renamings, self.converters, prefix, self.expected)
        return (
            (name, None) if renamed[0] not in self.expected and name in self.expected else renamed
        )

    def _fused_experts(self, name: str) -> list[str]:
        """Quantizers store experts one by one, also where transformers reads them only fused."""
        layer = LAYER.fullmatch(self._rename(name)[0])
        if not layer or not SPLIT_EXPERT.fullmatch(name):
            return []
        return [
            one
            for one in self.expected
            if one.startswith(layer["layer"]) and re.search(r"\.experts\.[a-z]", one)
        ]

    def _loads_into(self, name: str, quantized: bool) -> tuple[list[str], str | None]:
        for candidate in [name, *unquantized_names(name)] if quantized else [name]:
            target, pattern = self._rename(candidate)
            if target in self.expected:
                # One stored matrix may be split into several, of which only the first is named.
                parts = self.converter_of[pattern].target_patterns if pattern else [target]
                return [target.replace(parts[0], part) for part in parts], pattern
        return self._fused_experts(name), None

    def _missing_experts(self, loaded: Mapping[str, list[str]]) -> Iterator[str]:
        """Experts that are stored one by one share a loaded name, so they are counted here."""
        matrices, counts = defaultdict[str, set[str]](set), dict[str, int]()
        stored = set()
        for name, targets in loaded.items():
            found = SPLIT_EXPERT.fullmatch(name)
            if found and self.expected[targets[0]].ndim == 3:
                stored.add(name.rpartition(".")[0])
                matrices[found["experts"]].add(found["matrix"])
                counts[found["experts"]] = len(self.expected[targets[0]])
        for experts, count in counts.items():
            # Some families add experts without weights to the fused tensor.
            count = min(count, self.config.get("num_experts", count))
            wanted = (f"{experts}.{at}.{one}" for at in range(count) for one in matrices[experts])
            yield from (f"{module}.weight" for module in wanted if module not in stored)

    def _missing_members(self, patterns: Mapping[str, set[str]]) -> Iterator[str]:
        """Tensors that are concatenated as they load, such as gate and up, need every member."""
        for target, seen in patterns.items():
            converter = self.converter_of[min(seen)]
            joins = any(isinstance(step, Concatenate) for step in converter.operations)
            if joins and len(seen) < len(converter.source_patterns):
                yield target

    def compare(self, names: Iterable[str], quantized: bool) -> NameComparison:
        names = sorted(names, key=dot_natural_key)  # some renamings depend on the order
        loaded, unexpected, shapes = dict[str, list[str]](), [], {}
        patterns = defaultdict[str, set[str]](set)
        ignored, mtp = (
            self.model._keys_to_ignore_on_load_unexpected,
            mtp_tensors(self.config, names),
        )
        for name in names:
            targets, pattern = self._loads_into(name, quantized and not OPTIONAL.search(name))
            renamed, converted = self._rename(name)
            if targets:
                loaded[name] = targets
            elif not (name in mtp or OPTIONAL.search(name) or _any_of(ignored, renamed)):
                unexpected.append(name)
            if pattern:
                patterns[targets[0]].add(pattern)
            if renamed in self.expected and not converted:
                shapes[name] = tuple(self.expected[renamed].shape)

        present = {target for targets in loaded.values() for target in targets}
        tied = self.model.all_tied_weights_keys
        present |= {source for copy, source in tied.items() if copy in present} | set(tied)
        missing = {
            name
            for name in self.expected.keys() - present
            if not _any_of(self.model._keys_to_ignore_on_load_missing, name)
        }
        missing.update(self._missing_experts(loaded), self._missing_members(patterns))
        return NameComparison(sorted(missing, key=dot_natural_key), unexpected, shapes)
