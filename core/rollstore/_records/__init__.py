"""Records in memory and as bytes. Knows nothing of buffers."""
