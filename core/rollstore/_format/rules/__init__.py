"""What each entry of the log does to the state."""
