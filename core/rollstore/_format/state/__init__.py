"""All that a buffer is, apart from its payloads. Replay builds it, and a checkpoint saves it."""
