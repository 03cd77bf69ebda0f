"""What a stored tensor's name says about it, in any family and with no need for torch."""

import re
from collections.abc import Iterable

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.layout import TOWER

LAYER = re.compile(r"(?P<layer>(?:.*\.)?(?:layers|h)\.(?P<index>\d+)\.)(?P<rest>.+)")
SPLIT_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<index>\d+)\.(?P<matrix>.+)\.\w+")
# Buffers that older versions of transformers saved, and the scales of a quantized KV cache.
OPTIONAL = re.compile(
    r"(inv_freq|position_ids|masked_bias|(attn|attention)\.bias|rotary_emb\.\w+_cached"
    r"|\.([qkv]|kv|prob)_(scale|zero_point))$"
)


def mtp_layers(config: Config) -> int:
    """How many multi-token prediction (MTP) layers the config declares."""
    count = config.get("num_nextn_predict_layers") or config.get("mtp_num_hidden_layers")
    return count if isinstance(count, int) else 0


def mtp_tensors(config: Config, names: Iterable[str]) -> set[str]:
    """The MTP head, which is stored under its own name or as layers after the last."""
    depth = config.get("num_hidden_layers", 0)
    after_the_last = range(depth, depth + mtp_layers(config))

    def is_mtp(name: str) -> bool:
        if re.search(r"(^|\.)mtp", name):
            return True
        found = LAYER.fullmatch(name)
        return bool(found and int(found["index"]) in after_the_last and not TOWER.fullmatch(name))

    return set(filter(is_mtp, names))


def unquantized_names(name: str) -> list[str]:
    """What a quantized tensor may stand for. Each method has its own parts for one weight."""
    module = name.rpartition(".")[0]
    return [
        f"{module}.weight",  # q_proj.qweight
        f"{name.partition('.weight.')[0]}.weight",  # q_proj.weight.absmax
        re.sub(r"_(blocks|packed|(weight_|input_)?scale\w*)$", "", name),  # down_proj_blocks
    ]
