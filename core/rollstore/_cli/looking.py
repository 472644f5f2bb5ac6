def stats() -> None:
    """Show."""


def head() -> None:
    """Show."""
