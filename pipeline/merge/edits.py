"""What one adapter does to each tensor of the base."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

from pipeline.findings import Finding, some
from pipeline.merge import rules
from pipeline.merge.adapter import LoadedAdapter, Part
from pipeline.merge.base import Base, is_targeted
from pipeline.merge.keys import Key, Renaming, Role, parse_key, renamings
from pipeline.merge.orientation import orient


@dataclass(frozen=True)
class Lora:
    a: Part
    b: Part
    bias: Part | None
    magnitude: Part | None
    rank: int
    alpha: float
    rslora: bool
    weight: float

    @property
    def scale(self) -> float:
        return self.weight * self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


@dataclass
class Edit:
    """Applied in this order: the whole tensor, then single rows, then the updates."""

    whole: Part | None = None
    rows: list[tuple[list[int], Part]] = field(default_factory=list)
    loras: list[Lora] = field(default_factory=list)


@dataclass(frozen=True)
class Binding:
    """An adapter's tensors, each under the base tensor that it belongs to."""

    adapter: LoadedAdapter
    renaming: Renaming
    parts: dict[str, dict[Role, Part]]


def _expected_shape(base: Base, key: Key, name: str, rank: int) -> list[int | None]:
    """None stands for a size that may differ: the vocabulary, or the number of trained tokens."""
    shape: list[int | None] = list(base.shape(name))
    if name in (base.embedding, base.head):
        shape[0] = None
    if not key.factor:
        return shape
    if len(shape) != 2:
        return []
    outputs, inputs = reversed(shape) if base.is_transposed(name) else shape
    sizes = {"A": [rank, inputs], "B": [outputs, rank], "tokens": [None, shape[1]]}
    return sizes.get(key.role, [outputs])


def _misfit(base: Base, part: Part, name: str) -> str | None:
    if part.key.factor and base.is_fused(name):
        return None  # orient checks these
    rank = part.shape[0 if part.key.role == "A" else -1] if part.shape else 0
    expected = _expected_shape(base, part.key, name, rank)
    if len(expected) == len(part.shape) and all(
        want in (None, size) for want, size in zip(expected, part.shape, strict=True)
    ):
        return None
    if part.key.factor and not expected:
        return f"{part.key.text} adapts {name}, which is not a matrix. Merge it with peft"
    return (
        f"{part.key.text} has the shape {list(part.shape)}, which doesn't fit {name} "
        f"{list(base.shape(name))}. The adapter was trained on another base"
    )


def _bind_mlx_embedding(
    base: Base, adapter: LoadedAdapter, bound: dict[str, dict[Role, Part]]
) -> None:
    """Name the embedding's factors as peft does. In mlx-lm they also adapt a tied head."""
    parts = bound[base.embedding]
    if parts.keys() != {"A", "B"}:
        raise adapter.refuse(
            f"its tensors for {base.embedding} are not a plain LoRA, and mlx-lm's DoRA of an "
            "embedding differs from peft's. Export a whole model with mlx_lm.fuse."
        )
    for role, part in parts.items():
        parts[role] = replace(part, key=replace(part.key, factor=f"lora_embedding_{role}"))

    def for_head(role: Role, part: Part) -> Part:
        key = parse_key(f"{base.head.removesuffix('weight')}lora_{role}.weight")
        return Part(key, part.shape[::-1], lambda: part.load().T)

    if base.tied:
        bound[base.head] = {"A": for_head("A", parts["B"]), "B": for_head("B", parts["A"])}


def bind(base: Base, adapter: LoadedAdapter) -> Binding:
    known = base.names(adapter.config.target_parameters or [])
    by_key = {part.key: part for part in adapter.parts}
    found = renamings(list(by_key), known, lambda key, name: not _misfit(base, by_key[key], name))
    if len(found) > 1:
        raise adapter.refuse(
            f"its tensor names fit the base in several ways ({some(found)}). "
            "Save it again from the model class that the base's config names."
        )
    if not found:
        strays = [key.text for key in by_key if key.target not in known]
        if all(re.search(r"\.experts\.\d+\.", stray) for stray in strays):
            raise adapter.refuse(
                f"it adapts experts one by one ({some(strays)}), and the base has no experts of "
                "those names or numbers, or fuses them in a layout that transformers doesn't "
                "declare. Merge into the checkpoint that it was trained on."
            )
        raise adapter.refuse(
            f"{len(strays)} of {len(by_key)} tensors belong to nothing in the base, and no one "
            f"renaming fits them all: {some(strays)}. Is {base.checkpoint.folder.name} the model "
            "that it was trained on?"
        )
    bound: dict[str, dict[Role, Part]] = {}
    for key, part in by_key.items():
        name = known[found[0](key.target, known)]
        if problem := _misfit(base, part, name):
            raise adapter.refuse(f"{problem}.")
        twin = bound.setdefault(name, {}).setdefault(key.role, part)
        if twin is not part and (key.factor or not twin.equals(part)):
            raise adapter.refuse(
                f"{twin.key.text} and {key.text} are the same tensor twice. "
                "Save one adapter alone, with save_pretrained."
            )
    orient(base, adapter, bound)
    if adapter.files.is_mlx and base.embedding in bound:
        _bind_mlx_embedding(base, adapter, bound)
    return Binding(adapter, found[0], bound)


def _lora(base: Base, adapter: LoadedAdapter, name: str, parts: dict[Role, Part]) -> Lora:
    config, key = adapter.config, next(part.key for part in parts.values() if part.key.factor)
    if "A" not in parts or "B" not in parts:
        raise adapter.refuse(f"{key.module} has only one of lora_A and lora_B. Save it again.")
    for role, flag in (("magnitude", "use_dora"), ("B_bias", "lora_bias")):
        wanted = getattr(config, flag)
        if wanted != (role in parts):
            raise adapter.refuse(
                f"{flag} is {str(wanted).lower()}, but {key.module} has "
                f"{'no' if wanted else 'a'} {role} tensor. Use the config that training saved."
            )
    parameter = base.runtime.get(name, name)
    known_as = parameter if is_targeted(parameter, config.target_parameters) else key.module
    rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern, known_as), config.r)
    alpha = config.alpha_pattern.get(
        get_pattern_key(config.alpha_pattern, known_as), config.lora_alpha
    )
    stacked = rank * (base.parameters[name].shape[0] if base.is_fused(name) else 1)
    if (ranks := {parts["A"].shape[0], parts["B"].shape[-1]}) != {stacked}:
        raise adapter.refuse(
            f"{key.module} has rank {some(sorted(ranks))} in the file and {stacked} by the config, "
            "so its scale is unknown. Use the config that training saved."
        )
    if config.use_dora and adapter.files.weight != 1:
        raise adapter.refuse("a weight can't scale DoRA, which also sets magnitudes. Use weight 1.")
    return Lora(
        *(parts["A"], parts["B"], parts.get("B_bias"), parts.get("magnitude")),
        *(rank, alpha, config.use_rslora, adapter.files.weight),
    )


def _token_rows(adapter: LoadedAdapter, part: Part) -> tuple[list[int], Part]:
    indices = adapter.config.trainable_token_indices
    if isinstance(indices, dict):
        own = [rows for name, rows in indices.items() if is_targeted(part.key.module, [name])]
        indices = (own or list(indices.values()) or [None])[0]  # a tied head follows its embedding
    if not indices or len(indices) != part.shape[0]:
        raise adapter.refuse(
            f"{part.key.text} has {part.shape[0]} rows, but trainable_token_indices lists "
            f"{len(indices or ())}. Use the config that training saved."
        )
    return list(indices), part


def _share_tied(base: Base, binding: Binding, edits: dict[str, Edit]) -> None:
    """In training, what was loaded into one of the tied pair was in the other too."""
    config = binding.adapter.config
    embedding, head = (edits.setdefault(name, Edit()) for name in (base.embedding, base.head))
    for name, own, other in ((base.embedding, embedding, head), (base.head, head, embedding)):
        parts = binding.parts.get(name, {})
        module = base.runtime[name].removesuffix(".weight")
        is_copy = "trained" in parts or is_targeted(module, config.modules_to_save)
        shared = parts.get("frozen") if is_copy and not config.ensure_weight_tying else own.whole
        other.whole = other.whole or shared
    head.rows = head.rows or list(embedding.rows)


def edits_of(base: Base, binding: Binding) -> dict[str, Edit]:
    adapter, edits = binding.adapter, dict[str, Edit]()
    for name, parts in binding.parts.items():
        edit = edits.setdefault(name, Edit())
        copies = [parts[role] for role in ("trained", "whole") if role in parts]
        if copies and not copies[0].equals(copies[-1]):
            raise adapter.refuse(f"it holds two different trained copies of {name}. Save it again.")
        edit.whole = copies[0] if copies else parts.get("frozen")
        if "tokens" in parts:
            edit.rows.append(_token_rows(adapter, parts["tokens"]))
        if parts.keys() & {"A", "B", "B_bias", "magnitude"}:
            edit.loras.append(lora := _lora(base, adapter, name, parts))
            if lora.bias:
                if (bias := name.removesuffix("weight") + "bias") not in base.runtime:
                    raise adapter.refuse(
                        f"lora_bias adds a bias to {name}, where the base has none to hold it. "
                        "Train without lora_bias."
                    )
                edits.setdefault(bias, Edit()).loras.append(lora)
    if base.tied:
        _share_tied(base, binding, edits)
    return edits


def completeness(base: Base, binding: Binding) -> Iterator[Finding]:
    """Refuse an adapter that lacks some layers' tensors: peft would leave those untrained."""
    adapter, config = binding.adapter, binding.adapter.config

    def kind(name: str) -> str:
        return re.sub(r"\.\d+(?=\.)", ".*", name)

    adapted = {name for name, parts in binding.parts.items() if "A" in parts}
    saved = {name for name, parts in binding.parts.items() if parts.keys() & {"whole", "trained"}}
    kinds, lost, untouched = set(map(kind, adapted)), [], set()
    # Experts that are stored fused count where the adapter treats them one by one.
    singles = {name: name for name in base.experts if kind(name) in kinds}
    for stored, name in (base.runtime | singles).items():
        module = name.removesuffix(".weight")
        if stored in adapted or stored in saved or module == name:
            continue
        if is_targeted(module, config.modules_to_save):
            if not (base.tied and config.ensure_weight_tying):
                lost.append(stored)
        elif config.target_modules and check_target_module_exists(config, module):
            if kind(stored) in kinds:
                lost.append(stored)
            elif len(base.shape(stored)) == 2:
                untouched.add(kind(module))
    if lost:
        raise adapter.refuse(
            f"its config says that {some(lost)} were trained, but the file holds nothing for them. "
            "It is incomplete: save it again. If they were left out on purpose, say so in "
            "layers_to_transform or exclude_modules."
        )
    if untouched:
        modules = sorted(untouched)
        yield rules.TARGET_UNTRAINED.found(f"No tensors for {some(modules)}.", modules=modules)
