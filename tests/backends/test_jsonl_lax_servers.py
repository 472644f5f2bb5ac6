"""Servers that accept a header and ignore it: If-None-Match on S3, and Range on HTTP."""

import contextlib
import gc
import http.server
import json
import re
import threading
import types
import uuid

import fsspec
import pytest

import rollstore


@contextlib.contextmanager
def serving(server):
    thread = threading.Thread(target=server.serve_forever)
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        thread.join()
        server.server_close()


@pytest.fixture
def store(monkeypatch):
    """moto, behind a filter that drops If-None-Match once `lax` is set."""
    from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    moto, store = DomainDispatcherApplication(create_backend_app), types.SimpleNamespace(lax=False)

    def filtered(request, respond):
        if store.lax:
            request.pop("HTTP_IF_NONE_MATCH", None)
        return moto(request, respond)

    with serving(make_server("127.0.0.1", 0, filtered, threaded=True)) as url:
        bucket, keys = uuid.uuid4().hex, {"key": "dummy", "secret": "dummy", "endpoint_url": url}
        system = fsspec.filesystem("s3", **keys, use_listings_cache=False)
        system.call_s3("create_bucket", Bucket=bucket)
        store.settings = {"path": f"s3://{bucket}/data.jsonl", "options": {"storage_options": keys}}
        store.objects = lambda: {name: system.cat_file(name) for name in system.find(bucket)}
        yield store


def test_a_store_without_conditional_writes_gets_no_buffer(store):
    store.lax = True
    with pytest.raises(rollstore.ConfigError, match="ignores If-None-Match"):
        rollstore.open(store.settings)
    assert store.objects() == {}


def test_a_buffer_that_is_on_such_a_store_can_be_read_but_not_changed(store):
    with rollstore.open(store.settings) as buffer:
        buffer.write([{"n": 1}, {"n": 2}])
    del buffer
    gc.collect()  # handles of one process share what they know of the store
    store.lax, before = True, store.objects()
    assert not any("probe" in name for name in before)
    with rollstore.open(store.settings) as buffer:
        assert next(iter(buffer.scan(9)))["n"].tolist() == [1, 2]
    with (
        pytest.raises(rollstore.ConfigError, match="ignores If-None-Match"),
        rollstore.open(store.settings) as buffer,
    ):
        buffer.write({"n": 3})
    assert store.objects() == before


@contextlib.contextmanager
def web_server(content, ranges, tells_size=True):
    """Gives the file's URL, and the size of each body sent. `ranges` says if the n-th request gets one."""
    sent = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/data.jsonl":
                return self.send_error(404)
            asked, body = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""), content
            if asked and ranges(len(sent)):
                body = content[int(asked[1]) : int(asked[2]) + 1]
            self.send_response(200 if body is content else 206)
            if tells_size:
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                sent.append(len(body))
                with contextlib.suppress(ConnectionError):
                    self.wfile.write(body)
            return None

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as url:
        yield f"{url}/data.jsonl", sent


def lines(count):
    return "".join(json.dumps({"n": n, "text": "x" * 100}) + "\n" for n in range(count)).encode()


def scanned(url):
    with rollstore.open(url, create=False) as buffer:
        return [n for batch in buffer.scan(500) for n in batch["n"].tolist()]


@pytest.mark.parametrize("count", [1, 10_000])
@pytest.mark.parametrize(("ranges", "tells_size"), [(True, True), (False, True), (False, False)])
def test_a_file_on_any_web_server_is_read_right_and_not_once_for_each_chunk(count, ranges, tells_size):
    content = lines(count)
    with web_server(content, lambda _: ranges, tells_size) as (url, sent):
        assert scanned(url) == list(range(count))
    assert sum(sent) <= 5 * len(content)


def test_a_server_that_stops_serving_ranges_is_read_right():
    with web_server(lines(10_000), lambda request: request < 3) as (url, _):
        assert scanned(url) == list(range(10_000))


def test_a_broken_line_is_named_without_ranges_too():
    with (
        web_server(lines(5000) + b"broken\n", lambda _: False) as (url, _),
        pytest.raises(rollstore.RecordError, match="line 5001"),
    ):
        scanned(url)
