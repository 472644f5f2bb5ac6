"""One buffer over several served shards."""
