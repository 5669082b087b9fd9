"""Process groups, collectives and the watchdog, on top of `torch.distributed`."""
