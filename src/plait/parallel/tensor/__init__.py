"""Tensor and sequence parallelism, as in Megatron-LM."""
