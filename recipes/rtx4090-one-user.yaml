# One RTX 4090 and one stream, where memory bandwidth sets the speed.
name: rtx4090-one-user
base: Qwen/Qwen2.5-7B-Instruct
# adapters: [out/checkpoint-900]
# data: chats.jsonl
candidates: [bf16, fp8, awq, gptq]
workload: {preset: chat, objective: latency}
target: {gpu: RTX 4090}
