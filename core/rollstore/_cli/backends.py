def backends() -> None:
    """List the backends."""
