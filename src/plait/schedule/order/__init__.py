"""The compiler's second pass decides when each rank runs its forward and backward passes."""
