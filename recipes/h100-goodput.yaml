# One H100: the highest rate at which 95% of requests meet the SLO.
name: h100-goodput
base: Qwen/Qwen2.5-7B-Instruct
# adapters: [out/checkpoint-900]
# data: chats.jsonl
candidates: [bf16, fp8, awq, gptq]
workload:
  input_tokens: 1024
  output_tokens: 128
  slo: {ttft_ms: 500, tpot_ms: 30}
target: {gpu: H100}
