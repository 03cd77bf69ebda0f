# Two RTX 3090s. They have no FP8 arithmetic, so INT8 races the 4-bit formats, on both cards.
name: 2x-rtx3090-chat
base: Qwen/Qwen2.5-7B-Instruct
# adapters: [out/checkpoint-900]
# data: chats.jsonl
candidates: [bf16, int8, awq, gptq]
workload:
  preset: chat
  slo: {ttft_ms: 500, tpot_ms: 40}
target: {gpu: RTX 3090, count: 2}
