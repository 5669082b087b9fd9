"""Data on servers and in object storage, and shards that are opened only when their turn comes."""
