from dataclasses import dataclass

# Hessians and growing KV caches fragment torch's GPU memory, which a small card can't spare.
TORCH_ENV = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


@dataclass(frozen=True)
class Compute:
    """What a step that runs the model may use."""

    gpu: bool = True
    max_bytes: int | None = None
    trust_remote_code: bool = False
