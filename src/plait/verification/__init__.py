"""`plait verify`: compares a layout with one process, before any GPU is booked."""
