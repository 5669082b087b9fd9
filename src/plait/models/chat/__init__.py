"""Turns a conversation into token ids and labels, through the model's chat template."""
