"""What the readers and the models agree on: a conversation, its media, and the sample that it becomes."""
