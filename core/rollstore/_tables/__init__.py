"""Columns of metadata in memory, and the trees that index them. Knows nothing of buffers."""
