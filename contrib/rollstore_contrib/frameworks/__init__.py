"""Plug-ins for frameworks that post-train language models. Each module imports its own framework."""
