"""The compiler's first pass decides which rank computes which sample and which item."""
