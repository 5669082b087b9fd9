"""`plait demo`: a small model, the images and sounds that it learns from, and the run itself."""
