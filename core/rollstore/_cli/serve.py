"""`rollstore serve`."""

import logging
import sys
from typing import Annotated

import typer

from rollstore._config.config import make_config
from rollstore._service.shared_memory import Slots
from rollstore._sockets import address
from rollstore._sockets.host import MOST_MESSAGE_BYTES, Host, message_limit


def serve(
    storage: Annotated[str, typer.Argument(help="A URL, a path or a config file.", show_default=False)],
    listen: Annotated[
        str | None,
        typer.Option(
            help="rollstore+unix:///path/to/socket, or rollstore://host:port with a key in ROLLSTORE_KEY.",
            show_default="a socket that only you can reach",
        ),
    ] = None,
    max_message: Annotated[
        str, typer.Option(metavar="SIZE", help="The most bytes in a request or a sample, such as 4GB.")
    ] = str(MOST_MESSAGE_BYTES),
) -> None:
    """Serve the buffers in a storage to many clients. It prints the URL that they open."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    endpoint = None if listen is None else address.parse(listen)
    host = Host(make_config(storage, {}), message_limit(max_message), may_return=True)

    def announce(endpoint: address.Endpoint) -> None:
        print(endpoint.url(), flush=True)
        print(f"Serving until SIGTERM or Ctrl-C. {_about_shared_memory()}", file=sys.stderr)

    host.run(endpoint or address.usual_endpoint(host.storage), announce)


def _about_shared_memory() -> str:
    try:
        Slots()
    except OSError as error:
        return f"Large payloads pass through the socket, for lack of shared memory: {error}."
    return "On this host, large payloads pass through shared memory that needs no room in /dev/shm."
