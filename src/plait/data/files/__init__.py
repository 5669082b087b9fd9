"""File formats, such as JSON, parquet and tar. Each gives `Rows`, and knows nothing of what a row means."""
