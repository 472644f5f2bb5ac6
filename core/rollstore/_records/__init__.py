"""Records as columns in memory. Knows nothing of buffers."""
