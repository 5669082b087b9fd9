"""LoRA adapters, and new tokens that are trained beside them."""
