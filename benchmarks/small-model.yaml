# The whole flow on a real model, with four candidates. Give it the inputs:
#   tuneship run benchmarks/small-model.yaml --set adapters=[/path/to/adapter] --set data=/path/to/rows.jsonl
name: small-model
base: HuggingFaceTB/SmolLM2-135M-Instruct
candidates: [bf16, fp8, awq, gptq]
calibration: {samples: 32, length: 512}
# A model of 135M drifts far more than a 7B, so these limits are looser than the defaults.
quality: {max_kl: 0.5, min_top1: 0.75, min_retention: null, generation_tokens: 192}
workload: {objective: throughput}
tuning: {flags: false}
