"""The stored format: the bytes, and what they mean. An edit in this folder can break stored data.

Every handle replays the same entries into the same state. So nothing here may read a clock, draw a random
number or run a user's code.
"""
