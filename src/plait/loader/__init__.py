"""The data loader, which prepares each step's program and tensors ahead of the executor."""
