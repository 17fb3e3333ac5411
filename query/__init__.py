"""Reading a lake: SQL, aligned tensors and summaries. Nothing here imports torch."""
