import time


def test_a_handle_looks_at_the_log_only_now_and_then_while_another_holds_a_lease(open_sqlite, monkeypatch):
    holder, watching = open_sqlite(lease_seconds=0.8), open_sqlite()
    holder.write({"n": 0})
    with holder.lease(1):
        backend, looks = watching._handle.engine.replica.backend, []
        headers = backend.headers
        monkeypatch.setattr(
            backend, "headers", lambda *args: looks.append(time.monotonic()) or headers(*args)
        )
        len(watching)
        time.sleep(0.5)
    assert 1 <= len(looks) <= 5 + 30 * (looks[-1] - looks[0])  # a look is due every 0.1 s
