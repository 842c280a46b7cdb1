"""Guards a live DeepSpeed engine."""
