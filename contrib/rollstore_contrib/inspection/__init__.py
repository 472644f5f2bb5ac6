"""`rollstore query` and `rollstore report`. They never create or change a buffer."""
