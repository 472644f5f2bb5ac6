"""`rollstore metrics`: a buffer's numbers, printed once or served to Prometheus."""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from rollstore._api.buffer import Buffer
from rollstore._api.buffer_argument import argument_config
from rollstore._api.opening import open as open_buffer
from rollstore._base.errors import ConfigError, RollstoreError
from rollstore._base.logs import logger
from rollstore._base.names import require
from rollstore._cli.looking import BufferArgument, NameOption
from rollstore._cli.output import AsJson, print_json, show, table
from rollstore._config.config import StorageConfig
from rollstore._engine.metrics import METRICS
from rollstore._sockets.connecting import is_served

_LOOPBACK, _PORT = "127.0.0.1", 9464


def metrics(
    buffer: BufferArgument,
    name: NameOption = None,
    listen: Annotated[bool, typer.Option("--listen", help="Serve them to Prometheus until Ctrl-C.")] = False,
    host: Annotated[str, typer.Option(help="Where to listen. Whoever reaches it can read them.")] = _LOOPBACK,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = _PORT,
    as_json: AsJson = False,
) -> None:
    """Print a buffer's metrics, or serve them to Prometheus."""
    if not listen and (host, port) != (_LOOPBACK, _PORT):
        raise typer.BadParameter("--host and --port need --listen")
    with contextlib.closing(_Collector(argument_config(buffer, name, {"create": False}))) as collector:
        numbers = collector.numbers()  # also before it listens, so that a mistake shows at the start
        if listen:
            _serve(collector, host, port)
            return
    if as_json:
        print_json(numbers)
    else:
        show(table((key, round(value, 3)) for key, value in numbers.items()))


def _serve(collector: "_Collector", host: str, port: int) -> None:
    prometheus = require("prometheus_client", "rollstore metrics --listen")
    logging.basicConfig(format="%(asctime)s %(message)s")
    registry = prometheus.CollectorRegistry()
    registry.register(collector)
    try:
        server, thread = prometheus.start_http_server(port, host, registry)
    except OSError as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error}") from None
    with server, contextlib.suppress(KeyboardInterrupt):
        print(f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics", flush=True)
        print("Serving until SIGTERM or Ctrl-C.", file=sys.stderr)
        try:
            thread.join()
        finally:
            server.shutdown()


class _Collector:
    """Reads the buffer at each scrape."""

    def __init__(self, config: StorageConfig) -> None:
        self._config, self._lock = config, threading.Lock()
        self._buffer: Buffer | None = None

    def numbers(self) -> dict[str, float]:
        """Without those of the handle, which only looks."""
        if is_served(self._config):  # an open handle would wait for minutes for a server that is down
            with open_buffer(self._config) as buffer:
                found = buffer.metrics()
        else:
            with self._lock:
                try:
                    if self._buffer is None:
                        self._buffer = open_buffer(self._config)
                    found = self._buffer.metrics()
                except RollstoreError:
                    self.close()  # a buffer that is made anew needs a new handle
                    raise
        return {key: value for key, value in found.items() if key.partition("/")[0] in METRICS}

    def close(self) -> None:
        buffer, self._buffer = self._buffer, None
        if buffer is not None:
            buffer.close()

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        try:
            numbers = self.numbers()
        except RollstoreError as error:
            logger.warning("Could not read the buffer: %s", error)
            numbers = {}
        up = GaugeMetricFamily("rollstore_up", "1 if the buffer could be read", labels=["buffer"])
        up.add_metric([self._config.name], bool(numbers))
        yield up
        for name, metric in METRICS.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"rollstore_{name}", metric.help, labels=["buffer", *metric.labels])
            for key, value in numbers.items():
                own_name, _, labels = key.partition("/")
                if own_name == name:  # only the first label, a subscription, can have a "/" in it
                    values = labels.rsplit("/", len(metric.labels) - 1) if metric.labels else []
                    family.add_metric([self._config.name, *values], value)
            yield family
