"""How far an artifact's predictions are from the fine-tune's, in transformers and in vLLM."""
