"""Data set formats, such as ShareGPT and Alpaca. Each turns a row into a `Conversation`."""
