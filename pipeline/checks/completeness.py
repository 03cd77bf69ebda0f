"""Are the tensors, the class name and the processor the ones that the architecture needs?"""

from collections.abc import Iterable

from pipeline.checkpoint.folder import CONFIG, Checkpoint, matching
from pipeline.checks.check_context import HEAD, CheckContext
from pipeline.checks.rule import Problem, Problems, copying, rule, setting
from pipeline.checks.shapes import has_known_layers
from pipeline.checks.tensor_names import LAYER, OPTIONAL, mtp_layers, mtp_tensors
from pipeline.findings import some

# Each file, and the keys under which transformers 5 nests it in processor_config.json instead.
PROCESSOR_PARTS = {
    "preprocessor_config.json": ("image_processor", "feature_extractor", "audio_processor"),
    "video_preprocessor_config.json": ("video_processor",),
}


def _modules(model: CheckContext) -> set[str]:
    """Modules are compared, not tensors, since quantizing renames a module's tensors."""
    names = model.tensor_names - mtp_tensors(model.config, model.tensor_names)
    return {
        name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0] or name
        for name in names
        if not OPTIONAL.search(name) and not HEAD.fullmatch(name)
    }


def _differences(model: CheckContext) -> tuple[list[str], list[str]]:
    """What is missing and what is unexpected: for the architecture, or else beside the base."""
    if not model.tensors:
        return [], []
    if names := model.name_comparison:
        # tie-mismatch reports the head where it can.
        skip_head = has_known_layers(model) or model.config.get("tie_word_embeddings")
        missing = [name for name in names.missing if not (skip_head and HEAD.fullmatch(name))]
        return missing, names.unexpected
    if model.base and model.base.tensor_names:
        ours, theirs = _modules(model), _modules(model.base)
        return sorted(theirs - ours), sorted(ours - theirs)
    return [], []


def _is_certain(model: CheckContext, missing: Iterable[str]) -> bool:
    """Whether the model can't work without these tensors."""
    architecture, base = model.architecture, model.base
    if isinstance(architecture, str) or model.has_unread_quantization:
        return False
    needed = set(missing) - architecture.buffers
    if base and base.config.family == model.config.family and base.name_comparison:
        # If the base lacks them as well, the family may be published in another layout.
        return bool(needed.difference(base.name_comparison.missing))
    return bool(needed) and (architecture.is_named_in_config or not model.has_own_code)


@rule(
    "tensor-missing",
    "error",
    "A tensor that is not stored, or is stored under another name, is left random or fails the "
    "load. It is a warning where the base lacks it too, where only buffers are missing, or where "
    "transformers doesn't know the model's code or tuneship its quantization method.",
    "Export the model again, unwrapped from torch.compile, FSDP or peft. `tuneship merge` keeps "
    "the base's tensor names.",
)
def tensor_missing(model: CheckContext) -> Problems:
    missing, unexpected = _differences(model)
    if missing:
        message = f"The weights lack {some(missing)}."
        if unexpected:
            message += f" They hold {some(unexpected)} instead."
        values = {"missing": missing[:50], "unexpected": unexpected[:50]}
        yield Problem(message, values, severity=None if _is_certain(model, missing) else "warning")


@rule(
    "tensor-unexpected",
    "warning",
    "transformers drops a tensor that the architecture has no place for, so what training put in "
    "it is lost. vLLM refuses most such tensors.",
    "Use the config that belongs to these weights, or export again without the extra tensors.",
)
def tensor_unexpected(model: CheckContext) -> Problems:
    missing, unexpected = _differences(model)
    if unexpected and model.base and model.base.name_comparison:
        published = set(model.base.name_comparison.unexpected)
        unexpected = [name for name in unexpected if name not in published]
    if unexpected and not missing:  # otherwise tensor-missing names them
        message = f"The weights hold {some(unexpected)}, which the model has no place for."
        yield Problem(message, {"unexpected": unexpected[:50]})


@rule(
    "mtp-missing",
    "warning",
    "transformers drops a multi-token prediction (MTP) head when it loads a model, so a model "
    "that it saved can't use that head for speculative decoding. It is info without a base.",
    "Merge with `tuneship merge`, which keeps the head, or serve without MTP.",
)
def mtp_missing(model: CheckContext) -> Problems:
    if not model.tensors or mtp_tensors(model.config, model.tensors):
        return
    if model.base and model.base.tensor_names:
        if lost := sorted(mtp_tensors(model.base.config, model.base.tensor_names)):
            yield Problem(f"The weights lack the base's {some(lost)}.", {"missing": lost[:50]})
    elif mtp_layers(model.config):
        yield Problem("The config declares an MTP head, and none is stored.", severity="info")


@rule(
    "shared-kv-norm-missing",
    "error",
    "In Gemma layers that reuse another layer's KV cache, transformers saves no k_norm. vLLM 0.26 "
    "builds one there, and refuses an unquantized model without it. It is a warning from 0.27 to "
    "0.31, whose source was not read.",
    "Serve with vLLM 0.32 or later, or merge into the published base with `tuneship merge`, "
    "which keeps all of its tensors.",
)
def shared_kv_norm_missing(model: CheckContext) -> Problems:
    shared, depth = (model.config.get(k, 0) for k in ("num_kv_shared_layers", "num_hidden_layers"))
    if not shared or model.is_quantized:
        return
    norms = [
        int(found["index"])
        for name in model.language
        if (found := LAYER.fullmatch(name)) and found["rest"] == "self_attn.k_norm.weight"
    ]
    layers = sorted(set(range(depth - shared, depth)) - set(norms))
    if norms and layers and (severity := model.engine.planner.needs_shared_kv_norm(model.release)):
        message = f"No self_attn.k_norm is stored for layers {some(layers)}."
        yield Problem(message, {"layers": layers}, severity=severity)


@rule(
    "architecture-mismatch",
    "error",
    "vLLM chooses the model's code by `architectures`. Training wrappers write their own class "
    "there, such as FSDPLlamaForCausalLM. It is a warning where the name may be intended.",
    "Set `architectures` in config.json to the base's.",
    fixable=True,
)
def architecture_mismatch(model: CheckContext) -> Problems:
    stated, names, base = model.config.raw.get("architectures"), model.class_names, model.base
    theirs = base.class_names if base else []
    if not model.files.has(CONFIG) or (theirs and stated == theirs):
        return
    built = model.architecture if model.tensors else None
    built = None if isinstance(built, str) else built
    same_type = base and base.config.raw.get("model_type") == model.config.raw.get("model_type")
    inherited = theirs if same_type else []
    expected = inherited or ([built.name] if built else [])
    repair = setting(CONFIG, architectures=expected) if expected else None
    values = {"architectures": stated, "expected": expected or theirs}
    message = f"architectures is {stated!r}; expected {expected or 'a list of class names'}."
    if not names:
        if stated or expected:
            yield Problem(message, values, repair, None if stated else "warning")
        return
    is_foreign = built and not built.is_named_in_config and not model.has_own_code
    is_wrapper = expected and names[0] == f"FSDP{expected[0]}"
    if is_wrapper or names[0].startswith("PeftModel") or (is_foreign and inherited):
        yield Problem(message, values, repair)
    elif is_foreign:  # vLLM has classes that transformers lacks
        yield Problem(message, values, severity="warning")
    elif theirs:
        message = f"architectures is {stated}, and the base's is {theirs}."
        yield Problem(message, values, severity="warning")


def _processor_parts(files: Checkpoint) -> set[str]:
    nested = files.json("processor_config.json")
    return {path.name for path in matching(files.folder, ["*processor_config.json"])} | {
        name for name, keys in PROCESSOR_PARTS.items() if any(key in nested for key in keys)
    }


@rule(
    "processor-missing",
    "error",
    "vLLM loads an image or audio model's processor at startup, even to serve text. Saving only "
    "the model and the tokenizer leaves it out. It is a warning without a base, or where only a "
    "lesser part is missing.",
    "Copy the base's preprocessor_config.json and processor_config.json. --fix does.",
    fixable=True,
)
def processor_missing(model: CheckContext) -> Problems:
    has_towers = model.config.raw.get("vision_config") or model.config.raw.get("audio_config")
    if not model.has_weights or model.files.gguf or not has_towers:
        return
    ours = _processor_parts(model.files)
    if not model.base:
        if not ours:
            message = "The model takes images or audio, and the folder has no processor files."
            yield Problem(message, severity="warning")
    elif lost := sorted(_processor_parts(model.base.files) - ours):
        theirs = matching(model.base.files.folder, ["*processor_config.json", "*processing_*.py"])
        absent = [path for path in theirs if not model.files.has(path.name)]
        names = [path.name for path in absent] or lost
        yield Problem(
            f"The folder lacks the base's {some(names)}.",
            {"missing": names},
            copying(absent) if absent else None,
            None if "preprocessor_config.json" in lost else "warning",
        )


CHECKS = [
    architecture_mismatch,
    tensor_missing,
    tensor_unexpected,
    mtp_missing,
    shared_kv_norm_missing,
    processor_missing,
]
