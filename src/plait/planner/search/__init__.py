"""The search for the quickest plan that fits in memory."""
