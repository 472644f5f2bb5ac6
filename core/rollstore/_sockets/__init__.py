"""Sockets as a transport: `rollstore serve`, and the clients that open its URL."""
