"""What a read asks for, whether it can be served, and how its records are picked."""
