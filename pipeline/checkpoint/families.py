"""Model types whose layers we know: with a gated MLP, a plain one, or experts."""

GATED = {
    *("llama", "mistral", "ministral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"),
    *("phi3", "granite", "smollm3", "olmo2", "cohere", "qwen2_vl", "qwen2_5_vl"),
    *("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"),
}
PLAIN = {"gpt2", "phi", "gpt_neox", "starcoder2"}
EXPERTS = {"mixtral", "qwen2_moe", "qwen3_moe"}

# Why no scheme applies to these.
NOT_QUANTIZED = {
    "gpt_oss": "llm-compressor splits its fused experts and their biases, and vLLM is not known "
    "to load this family in that form"
}

NO_AUTOROUND = {
    "gemma4_text": "AutoRound runs each layer alone, without the per-layer inputs and shared keys "
    "that Gemma 4's layers take. Use gptq"
}

NO_NVFP4_WITH_SHARED_KV = (
    "its layers that reuse another's KV cache store no k_proj or v_proj, and vLLM 0.26 would take "
    "their global scale from uninitialized memory. Use gptq or fp8"
)

# Their activations overflow float16.
NEEDS_BFLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")
