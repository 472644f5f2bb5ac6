"""What the long soak has found."""

import pytest

from rollstore._engine.compaction import Compaction


@pytest.mark.timeout(60)
def test_a_waiting_write_ends_if_room_comes_while_its_handle_compacts(open_sqlite, monkeypatch):
    writer, reader = open_sqlite(capacity=1), open_sqlite()
    writer.write({"serial": 0})

    def make_room_and_compact(*_):
        monkeypatch.undo()
        reader.take(1)
        return True

    monkeypatch.setattr(Compaction, "is_due", make_room_and_compact)
    assert writer.write({"serial": 1}, timeout=0.1).tolist() == [1]
    assert reader.take(1)["serial"].tolist() == [1]
