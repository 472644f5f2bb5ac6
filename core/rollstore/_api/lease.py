"""Records that a reader holds until it says that it is done with them."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from rollstore._api.handle import Delivery, Handle
from rollstore._base import signals
from rollstore._base.errors import ConfigError, RollstoreError
from rollstore._base.logs import logger
from rollstore._base.waiting import call
from rollstore._batches.batch import Batch

NewValues = Mapping[str, Any] | Batch


class _LeaseBase:
    def __init__(self, handle: Handle, delivery: Delivery) -> None:
        self._handle, self._delivery = handle, delivery

    @property
    def batch(self) -> Batch:
        """The leased records."""
        return self._delivery.batch

    def __repr__(self) -> str:
        status = self._delivery.ended or "held"
        return f"<{type(self).__name__} of {len(self.batch)} from {self._handle}: {status}>"

    def _leave_block(self, error: BaseException | None) -> None:
        with signals.deferred:
            if self._delivery.ended:
                return
            if error is None:
                self._handle.ack_or_let_go(self._delivery)
            else:
                self._give_back(error)

    def _give_back(self, error: BaseException) -> None:
        try:
            # An interrupt or a cancellation is not the records' fault.
            self._handle.give_back(self._delivery, "failed" if isinstance(error, Exception) else "requeued")
        except RollstoreError as failure:  # must not hide the caller's own error
            logger.warning("Could not give a lease back: %s", failure)


def deliveries_of(leases: Iterable[object]) -> list[Delivery]:
    deliveries = []
    for lease in leases:
        if not isinstance(lease, _LeaseBase):
            raise ConfigError(f"ack takes leases, as in ack(*leases), got {type(lease).__name__}")
        deliveries.append(lease._delivery)  # noqa: SLF001 (hidden from users, not from `Buffer.ack`)
    return deliveries


class Lease(_LeaseBase):
    """`with` acknowledges on success, and counts a failed delivery on an exception."""

    def ack(self, *, update: NewValues | None = None, version: Any = None) -> None:
        """Finish with the records. Raises LeaseLostError if they are already being delivered again.

        `update` has new fields for them, as for `Buffer.update`. Both happen or neither does. `version` is
        that of the weights which made them: a record keeps the oldest version that it was ever given.
        """
        self._handle.ack([self._delivery], update, version)

    def requeue(self, delay: float = 0, *, update: NewValues | None = None, version: Any = None) -> None:
        """Put the records back in their place, to be delivered again after `delay` seconds.

        `update` and `version` are as for `ack`.
        """
        self._handle.give_back(self._delivery, "requeued", delay, update, version)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave_block(error)


class AsyncLease(_LeaseBase):
    """A `Lease` for coroutines."""

    async def ack(self, *, update: NewValues | None = None, version: Any = None) -> None:
        """See `Lease.ack`."""
        await call(self._delivery.engine.does_io, self._handle.ack, [self._delivery], update, version)

    async def requeue(
        self, delay: float = 0, *, update: NewValues | None = None, version: Any = None
    ) -> None:
        """See `Lease.requeue`."""
        await call(
            self._delivery.engine.does_io,
            self._handle.give_back,
            self._delivery,
            "requeued",
            delay,
            update,
            version,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await call(self._delivery.engine.does_io, self._leave_block, error)
