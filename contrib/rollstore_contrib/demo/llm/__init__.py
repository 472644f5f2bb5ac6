"""Asynchronous GRPO on a small language model: `rollstore demo --llm`."""
