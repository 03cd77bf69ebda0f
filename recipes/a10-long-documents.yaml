# One A10, and prompts of 4K tokens and more. Prefill is compute-bound, so 4-bit weights don't
# shorten the first token. INT8 is the 8-bit arithmetic that this card has.
name: a10-long-documents
base: Qwen/Qwen2.5-7B-Instruct
# adapters: [out/checkpoint-900]
# data: chats.jsonl
candidates: [bf16, int8, gptq]
context_length: 16384
workload:
  input_tokens: 4096
  output_tokens: 256
  concurrency: 8
  slo: {ttft_ms: 1500, tpot_ms: 60}
target: {gpu: A10}
