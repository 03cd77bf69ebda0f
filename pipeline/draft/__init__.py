"""Training an EAGLE-3 draft model on the fine-tune's own answers, for speculative decoding."""
