"""What a backend must do, and the calling of one."""
