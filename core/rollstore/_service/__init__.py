"""One process serves a buffer to many handles. It knows no transport."""
