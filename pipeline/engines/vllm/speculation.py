"""Speculative decoding in vLLM: its flag, what rules it out, and the flags and memory it needs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from packaging.version import Version

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.shape import Shape
from pipeline.engines.launch import DRAFT, Flag, reference_to
from pipeline.engines.speculation import Drafter, Drafting
from pipeline.engines.tuning import Deployment
from pipeline.engines.vllm.flags import token_count
from pipeline.engines.vllm.full_graphs import full_graph_flags, has_own_graph_settings
from pipeline.engines.vllm.memory import GRAPH_BYTES, batch_defaults
from pipeline.engines.vllm.proposals import LARGEST_GRAPH, USUAL_GRAPH
from pipeline.runtime.hardware import Device

FLAG = "speculative-config"
REFUSED_SAMPLING = ("min_p", "logit_bias")
REASON = (
    "A draft guesses the next tokens, and the model checks them all in one step, so its answers "
    "keep their distribution. vLLM then refuses requests that set min_p or logit_bias."
)
OWN_FLAGS = ("speculative-config", "spec-method", "spec-model", "spec-tokens")
LEAST_SEQUENCES, SEQUENCES_PER_STREAM = 64, 4
MIXED_GRAPH = 1024  # tokens; larger graphs are captured only where decoding alone needs them
HOST_STEP_MS = 5  # about what the host needs for a step with a draft

# The architectures whose class in vLLM hands an EAGLE-3 draft its hidden states, by the first
# release in which that was seen. Each name stands for its ForCausalLM and ForConditionalGeneration.
EAGLE3_SINCE = {
    Version("0.26"): """
        Afmoe Apertus Arcee Cwm Deepseek DeepseekV2 DeepseekV3 DeepseekV32 DeepseekV4 Ernie4_5
        Exaone4_5_ Gemma4 Gemma4Unified Glm GlmMoeDsa GPTBigCode GptOss HunYuanDenseV1 HunYuanMoEV1
        InternLM3 IQuestCoder KimiK25 Laguna LLaMA Llama Llama4 Llava Mellum MiMo MiMoV2 MiMoV2Flash
        MiniCPM MiniCPM3 MiniMaxM2 Ministral3 Mistral Mistral3 MistralLarge3 NemotronH Olmo Olmo2
        Phi3 Pixtral Qwen2 Qwen2_5_VL Qwen3 Qwen3_5 Qwen3_5Moe Qwen3Moe Qwen3Next Qwen3VL Qwen3VLMoe
        SmolLM3 Starcoder2 Step1 TeleChat2 TeleChat3 TeleFLM
    """,
    Version("0.32"): """
        Cohere2Moe FlexOlmo GPTNeoX Granite Jais2 KimiK3 KimiLinear Nanbeige Olmo3 Phi Plamo3
        SeedOss VaultGemma
    """,
}


def _takes_eagle3(architecture: str, release: str) -> bool:
    name = architecture.removesuffix("ForCausalLM").removesuffix("ForConditionalGeneration")
    return any(
        Version(release) >= since and name in names.split() for since, names in EAGLE3_SINCE.items()
    )


def why_no_eagle3(config: Config, release: str) -> str | None:
    architectures = config.get("architectures", [])
    if not architectures or any(_takes_eagle3(one, release) for one in architectures):
        return None
    return f"vLLM {release} is not known to serve {architectures[0]} with an EAGLE-3 draft."


def why_not(pinned: Mapping[str, Any], sampling: Sequence[Mapping[str, Any]]) -> str | None:
    if used := [name for name in REFUSED_SAMPLING if any(one.get(name) for one in sampling)]:
        return f"The requests use {' and '.join(used)}, which vLLM refuses when it speculates."
    if own := [name for name in pinned if name.split(".")[0] in OWN_FLAGS]:
        return f"The recipe's engine.flags sets {own[0]}, which the race never changes."
    if str(pinned.get("pipeline-parallel-size") or 1) != "1":
        return "A draft shares the model's embeddings, which pipeline-parallel-size rules out."
    if pinned.get("logits-processors"):
        return "vLLM can't speculate with the logits-processors in the recipe's engine.flags."
    return None


def flag_for(drafter: Drafter, tokens: int) -> Flag:
    model = {"model": reference_to(DRAFT)} if drafter.is_artifact else {}
    value = {"method": drafter.method, **model, "num_speculative_tokens": tokens}
    return Flag(name=FLAG, value=value, reason=REASON)


def drafting_in(flags: Mapping[str, Any]) -> Drafting | None:
    value = flags.get(FLAG)
    if not isinstance(value, dict) or not (
        tokens := token_count(value.get("num_speculative_tokens"))
    ):
        return None
    return Drafting(str(value.get("method")), tokens, value.get("model") == reference_to(DRAFT))


def own_head(model: Checkpoint) -> Drafter | None:
    """Its multi-token prediction layers. Merging or quantizing may have left them out."""
    config = model.config
    layers = config.get("num_nextn_predict_layers") or config.get("mtp_num_hidden_layers")
    if not layers:
        return None
    after_the_last = f".layers.{config.get('num_hidden_layers')}."
    own = [slot for name, slot in model.tensors.items() if "mtp" in name or after_the_last in name]
    if not own:
        return None
    return Drafter(
        method="mtp",
        most_tokens=layers if layers > 1 else 3,  # more would have to be a multiple of the layers
        is_artifact=False,
        weights_bytes=sum(slot.size for slot in own),
        layers=layers,
    )


def helpful_flags(deployment: Deployment) -> list[Flag]:
    """With a draft, requests end sooner, so more of the steps hold a prompt."""
    return full_graph_flags(deployment, HOST_STEP_MS)


def needed_flags(deployment: Deployment, flags: Mapping[str, Any]) -> Iterator[Flag]:
    """What goes with the speculation in `flags`, which are the tuned and pinned ones."""
    if not (drafting := drafting_in(flags)):
        return
    width, streams = drafting.tokens + 1, deployment.streams
    budget, usual = batch_defaults(deployment.device)
    budget = token_count(flags.get("max-num-batched-tokens")) or budget
    # Half of a step stays free for prompts, unless the workload's own streams need more.
    ample = min(usual, max(LEAST_SEQUENCES, SEQUENCES_PER_STREAM * streams), budget // (2 * width))
    sequences = max(1, ample, min(streams, budget // width))
    sequences = min(sequences, deployment.most_sequences or sequences)
    why = f"Each request has {width} tokens in a step, and logits for each, so fewer fit in one."
    yield Flag(name="max-num-seqs", value=sequences, reason=why)

    if deployment.device.is_cpu or has_own_graph_settings(flags):
        return
    decoding = min(streams, sequences) * width
    with_prompts = decoding * deployment.request_tokens / max(1, deployment.output_tokens)
    tokens = max(decoding, min(with_prompts, 2 * decoding, MIXED_GRAPH))
    size = min(64 * math.ceil(tokens / 64), LARGEST_GRAPH, budget)
    if size > USUAL_GRAPH:
        why = f"CUDA graphs must cover {width} tokens for each stream, and the prompts among them."
        yield Flag(name="max-cudagraph-capture-size", value=size, reason=why)


def working_bytes(shape: Shape, device: Device, flags: Mapping[str, Any]) -> int:
    """What speculation adds to a step's peak: logits, hidden states and the draft's graphs."""
    if not (drafting := drafting_in(flags)):
        return 0
    budget, usual = batch_defaults(device)
    rows = (token_count(flags.get("max-num-seqs")) or usual) * (drafting.tokens + 1)
    logits = 3 * 4 * max(0, rows - usual) * shape.vocabulary
    hidden_states = 2 * 8 * budget * shape.hidden  # of three layers, apart and joined, and its own
    return logits + hidden_states + (0 if device.is_cpu else GRAPH_BYTES // 2)
