# One T4. A 7B in 16 bits leaves it no KV cache, so the 4-bit formats race.
name: t4-chat
base: Qwen/Qwen2.5-7B-Instruct
# adapters: [out/checkpoint-900]
# data: chats.jsonl
candidates: [awq, gptq]
context_length: 4096
workload:
  preset: chat
  concurrency: 16
  slo: {ttft_ms: 2000, tpot_ms: 80}
target: {gpu: T4}
