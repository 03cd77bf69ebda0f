"""Which module feeds which, read from a few tokens' way through the model.

Smoothing divides a module's output channels by scales, and multiplies the weights that read them
by the same. Along a wrong or incomplete pair that ruins a model, so each pair is tried first.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from llmcompressor.modeling.moe.context import moe_calibration_context
from llmcompressor.modeling.offset_norm import norm_calibration_context
from torch import Tensor
from torch.nn import Linear, Module

from pipeline.checkpoint.layout import ROUTER
from pipeline.checkpoint.loading import Model, decoder_layers
from pipeline.data.corpus import Tokens

PROBE_TOKENS = 8
# The trial scales are 1/2 and 1/4, which change only a float's exponent. A sound pair therefore
# repeats every bit, in bfloat16 too, except where float16 underflows and flips a last bit (2**-10).
# A module that reads the channels unbalanced sees each of them off by at least a half (2**-1).
TOLERANCE = 2**-5
# Siblings with only a product, or an average over tokens, between them.
CHAINED = {
    "v_proj": "o_proj",
    "qkv_proj": "o_proj",
    "up_proj": "down_proj",
    "gate_up_proj": "down_proj",
}


@dataclass(frozen=True)
class Pair:
    """A module and all that read its output, as llm-compressor's patterns."""

    source: str
    readers: list[str]
    from_norm: bool


@dataclass
class Wiring:
    pairs: list[Pair] = field(default_factory=list)
    unsound: list[str] = field(default_factory=list)  # sources that can't be smoothed
    unreached: list[str] = field(default_factory=list)  # patterns of matrices that never ran


@dataclass(frozen=True)
class _Call:
    input: Tensor | None
    output: Tensor


class _AllSeenError(Exception):
    """Ends the forward pass once each kind of layer has run."""


def _first_tensor(value: Any) -> Tensor | None:
    first = value[0] if isinstance(value, tuple | list) and value else value
    return first if isinstance(first, Tensor) else None


def _weight_axes(module: Module) -> int:
    weight = getattr(module, "weight", None)
    return weight.ndim if isinstance(weight, Tensor) else 0


def _trace(layer: Module, run: Callable[[], Any]) -> dict[str, _Call]:
    """What the layer, its children and its modules with weights took and gave, in order."""
    calls: dict[str, _Call] = {}

    def record(name: str, _: Module | None, args: Any, output: Any) -> None:
        if (tensor := _first_tensor(output)) is not None:
            calls[name] = _Call(_first_tensor(args), tensor)

    with ExitStack() as stack:
        for name, module in layer.named_modules():
            if name and ("." not in name or _weight_axes(module)):
                stack.enter_context(module.register_forward_hook(partial(record, name)))
        record("", None, (), run())
    return calls


def _norm_readers(layer: Module, calls: dict[str, _Call], norm: str) -> list[str]:
    output = calls[norm].output
    readers = [
        name
        for name, call in calls.items()
        if call.input is not None
        and call.input.data_ptr() == output.data_ptr()
        and call.input.shape[-1] == output.shape[-1]
        and _weight_axes(module := layer.get_submodule(name)) == 2
        and (isinstance(module, Linear) or ROUTER.fullmatch(f".{name}"))
    ]
    for router in [name for name in readers if ROUTER.fullmatch(f".{name}")]:
        # Llama 4's experts read a weighted copy.
        experts = re.escape(router.rpartition(".")[0]) + r"\.experts\.\d+\.(gate|up)_proj"
        readers += [name for name in calls if re.fullmatch(experts, name) and name not in readers]
    return readers


def _chained_readers(layer: Module, calls: dict[str, _Call], source: str) -> list[str]:
    own = source.rpartition(".")[2]
    reader = source.removesuffix(own) + CHAINED[own]
    if reader not in calls:
        return []
    first, second = layer.get_submodule(source), layer.get_submodule(reader)
    if not isinstance(first, Linear) or not isinstance(second, Linear):
        return []
    parts = {"qkv_proj": 3, "gate_up_proj": 2}.get(own, 1)
    fits = first.out_features == parts * second.in_features and (parts == 1 or first.bias is None)
    return [reader] if fits else []


def _candidates(layer: Module, calls: dict[str, _Call]) -> list[dict[str, list[str]]]:
    """The readers of each source. The same pair in every expert makes one group."""
    groups: dict[str, dict[str, list[str]]] = {}
    for name in calls:
        readers = []
        if _weight_axes(layer.get_submodule(name)) == 1:
            readers = _norm_readers(layer, calls, name)
        elif name.rpartition(".")[2] in CHAINED:
            readers = _chained_readers(layer, calls, name)
        if readers:
            groups.setdefault(_any_expert(name), {})[name] = readers
    return list(groups.values())


def _shrink_output(scales: Tensor, module: Module, args: Any, output: Tensor) -> Any:
    if isinstance(module, Linear):  # of a fused matrix, the last rows
        return output / torch.nn.functional.pad(
            scales, (output.shape[-1] - len(scales), 0), value=1
        )
    # A norm runs again with changed weights, since not every norm is proportional to them.
    with ExitStack() as stack:
        for weight in module.parameters(recurse=False):
            stack.callback(setattr, weight, "data", weight.data)
            weight.data = weight.data / scales.to(weight)
        return module.forward(*args)


def _grow_input(scales: Tensor, _: Module, args: Any) -> Any:
    return (args[0] * scales.to(args[0]), *args[1:])


def _keeps_function(
    layer: Module, run: Callable[[], Any], before: dict[str, _Call], group: dict[str, list[str]]
) -> bool:
    """Whether every other module gives what it gave before, with trial scales on these pairs."""
    random = torch.Generator().manual_seed(0)
    with ExitStack() as stack:
        for source, readers in group.items():
            modules: list[Any] = [layer.get_submodule(name) for name in readers]
            powers = torch.randint(1, 3, modules[0].weight.shape[1:], generator=random)
            scales = (2**powers).to(before[source].output)
            shrink = partial(_shrink_output, scales)
            stack.enter_context(layer.get_submodule(source).register_forward_hook(shrink))
            for module in modules:
                stack.enter_context(module.register_forward_pre_hook(partial(_grow_input, scales)))
        after = _trace(layer, run)

    def same(name: str) -> bool:
        old, new = before[name].output.float(), after[name].output.float()
        return old.shape == new.shape and bool((new - old).norm() <= TOLERANCE * old.norm())

    return after.keys() == before.keys() and all(same(name) for name in before if name not in group)


def _structure(layer: Module) -> tuple[Any, ...]:
    """Equal for layers that run the same code: their modules, shapes and switches."""
    return tuple(
        (
            name,
            type(module),
            *(weight.shape for weight in module.parameters(recurse=False)),
            *(item for item in vars(module).items() if isinstance(item[1], bool | str)),
        )
        for name, module in layer.named_modules()
    )


def _any_expert(name: str) -> str:
    return re.sub(r"(?<=experts\\\.)\d+", r"\\d+", re.escape(name))


def _patterns(layers: str, names: Iterable[str]) -> list[str]:
    return [rf"re:{layers}\.{name}$" for name in dict.fromkeys(map(_any_expert, names))]


@torch.no_grad()
def read_wiring(model: Model, tokens: Tokens, smoothing: bool) -> Wiring:
    """Run one layer of each kind. For a model whose layers are all alike, that is the first."""
    layers, wiring = decoder_layers(model), Wiring()
    prefix = next(name for name, module in model.named_modules() if module is layers)
    kinds: dict[tuple[Any, ...], list[int]] = {}
    for at, layer in enumerate(layers):
        kinds.setdefault(_structure(layer), []).append(at)
    waiting = {
        alike[0]: rf"{re.escape(prefix)}\.({'|'.join(map(str, alike))})" for alike in kinds.values()
    }

    def examine(at: int, layer: Module, args: Any, kwargs: Any) -> None:
        if (alike := waiting.pop(at, None)) is None:
            return
        run = partial(layer.forward, *args, **kwargs)
        calls = _trace(layer, run)
        idle = (n for n, m in layer.named_modules() if isinstance(m, Linear) and n not in calls)
        wiring.unreached += _patterns(alike, idle)
        for group in _candidates(layer, calls) if smoothing else ():
            source, readers = next(iter(group.items()))
            if _keeps_function(layer, run, calls, group):
                from_norm = not isinstance(layer.get_submodule(source), Linear)
                pair = Pair(_patterns(alike, [source])[0], _patterns(alike, readers), from_norm)
                wiring.pairs.append(pair)
            else:
                wiring.unsound.append(source)
        if not waiting:
            raise _AllSeenError

    with ExitStack() as stack, suppress(_AllSeenError):
        stack.enter_context(norm_calibration_context(model))
        stack.enter_context(moe_calibration_context())  # every expert sees every token
        for at in waiting:
            hook = partial(examine, at)
            stack.enter_context(layers[at].register_forward_pre_hook(hook, with_kwargs=True))
        model(input_ids=torch.tensor([tokens[:PROBE_TOKENS]], device=model.device), use_cache=False)
    wiring.unreached += [rf"re:{alike}\..*" for alike in waiting.values()]
    return wiring
