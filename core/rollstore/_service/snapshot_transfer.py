"""In the client: carries a snapshot from a server or to one, a part at a time."""

from typing import IO

import numpy as np

from rollstore._base.errors import BackendError
from rollstore._service import messages
from rollstore._service.connection import Connection, tell
from rollstore._service.session import SNAPSHOT_PART_BYTES
from rollstore._service.transport import Transport


def fetch(connection: Connection, number: int, file: IO[bytes]) -> None:
    """`number` is what `StartSnapshot` gave."""
    offset = 0
    while len(part := connection.ask(messages.FetchSnapshot(number, offset))):
        file.write(part.data)
        offset += len(part)


def send(transport: Transport, handle: int, file: IO[bytes], size: int = 2**63) -> None:
    """The file's next bytes, from which the first `Join` of this handle can restore."""
    offset = 0
    while part := file.read(min(SNAPSHOT_PART_BYTES, size - offset)):
        if not tell(transport, messages.SendSnapshot(offset, np.frombuffer(part, np.uint8)), handle):
            raise BackendError(f"{transport.label} restarted during the restore: restore again")
        offset += len(part)
