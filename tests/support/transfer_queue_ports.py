"""Keeps TransferQueue on loopback. Its servers bind Ray's address, but it looks for free ports on all."""

import socket


def probe_on_loopback():
    """Call it before `transfer_queue.init`. Ray sends the actors' classes with the function that they use."""
    from transfer_queue import controller
    from transfer_queue.storage import simple_storage

    def get_free_port(ip):
        assert ip == "127.0.0.1", f"Ray's node has the address {ip}"
        with socket.socket() as probe:
            probe.bind((ip, 0))
            return probe.getsockname()[1]

    controller.get_free_port = simple_storage.get_free_port = get_free_port
