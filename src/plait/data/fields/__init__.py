"""Readers of the fields that several data set formats share: content, media, tools and loss weights."""
