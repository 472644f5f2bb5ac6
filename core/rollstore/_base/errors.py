"""The errors that Rollstore raises. Each takes only a message, so that it survives pickling and Ray."""


class RollstoreError(Exception):
    """The base of every Rollstore error."""


class ConfigError(RollstoreError, ValueError):
    """A setting or an argument is wrong."""


class UnfinishedRestoreError(ConfigError):
    """The storage holds part of a snapshot under this name, but no buffer."""


class RecordError(RollstoreError, ValueError):
    """A record or its metadata cannot be stored or read as asked."""


class MissingFieldError(RecordError, KeyError):
    """Some or all records of a batch lack the field."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes


class FullError(RollstoreError):
    """The write does not fit, and waiting is not allowed or cannot help."""


class TooLargeError(FullError):
    """The write would not fit even in the empty buffer."""


class EndedError(RollstoreError):
    """A write came after the end of the stream."""


class WaitTimeoutError(RollstoreError, TimeoutError):
    """The call ran out of time, and took or stored nothing."""


class LeaseLostError(RollstoreError):
    """The lease has expired or was given back, so its records will be delivered again."""


class WriterLostError(RollstoreError):
    """Nothing is left, and the last writer died without releasing the stream."""


class CorruptionError(RollstoreError):
    """Stored data is damaged or missing."""


class ReplacedError(CorruptionError):
    """The storage no longer holds the buffer that this handle opened."""


class BackendError(RollstoreError):
    """The storage failed or cannot be reached."""


class EndOfStream(RollstoreError):
    """Nothing is left, and all writers have released the stream."""
