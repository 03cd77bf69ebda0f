# Two RTX 4090s under 20 requests a second. The race tries tensor parallel and two replicas.
name: 2x-rtx4090-busy
base: Qwen/Qwen2.5-7B-Instruct
# adapters: [out/checkpoint-900]
# data: chats.jsonl
candidates: [bf16, fp8, awq]
workload:
  preset: chat
  objective: latency
  rate: 20
  slo: {ttft_ms: 1000, tpot_ms: 50}
target: {gpu: RTX 4090, count: 2}
