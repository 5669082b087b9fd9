"""`plait verify`: a layout beside one process, before any GPU is booked."""
