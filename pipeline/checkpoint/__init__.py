"""A model folder: where it comes from, its config, its tensors and how they are packed."""
