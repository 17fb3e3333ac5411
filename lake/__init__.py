"""The format on disk: commits, arrays and the catalog. No other package knows a file name."""
