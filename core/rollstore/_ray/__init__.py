"""Ray as a transport: each server is a named actor. Only `joining` can be imported without Ray."""
