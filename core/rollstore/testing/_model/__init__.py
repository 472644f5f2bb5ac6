"""A slow, obvious buffer, and a state machine that compares a real one with it.

The model (`buffer`, `intake`, `writes`, `reads`, `narrowing`, `updates`, `marks`) uses none of the engine's
code, so that they do not share mistakes.
"""
