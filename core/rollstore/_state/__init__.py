"""What a log of entries means.

Every handle replays the same entries into the same `State`. So nothing here may read a clock, draw a
random number or run a user's code, and a change to a rule is a change to the stored format.
"""
