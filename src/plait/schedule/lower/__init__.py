"""The compiler's third pass adds the transfers, the gradient reduction and the optimizer step."""
