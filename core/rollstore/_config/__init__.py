"""The settings of a handle, from keywords, mappings and files."""
