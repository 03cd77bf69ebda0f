"""What is wrong or slow in a `vllm serve` command and its log. `pipeline.explain` runs it."""
