"""The public classes and functions. They check arguments, run hooks, and call an engine."""
