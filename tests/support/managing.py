"""One operator's day with a buffer, for every way of reaching it."""

import json

import rollstore
from tests.support.terminal import fails, result_of, succeeds, typed

SETTINGS = {"subscriptions": ["logger", "trainer"], "required_fields": ["reward"], "capacity": 100}


def fill(buffer):
    """Ten records, of which the trainer has read six since a mark, and two that are set aside."""
    good = buffer.write([{"reward": float(n)} for n in range(10)], version=3)
    buffer.mark("start", "trainer")
    taken = buffer.take(6, subscription="trainer").ids
    aside = buffer.write([{"oops": 1}, {"oops": 2}])
    return good.tolist(), taken.tolist(), aside.tolist()


def assert_is_whole(copy, good, taken, aside):
    assert {name: copy.stats()["settings"][name] for name in SETTINGS} == SETTINGS
    assert sorted(copy.set_aside().ids.tolist()) == sorted(aside)
    assert copy.get(good)["reward"].tolist() == list(range(10))
    assert sorted(copy.take(4, subscription="trainer", timeout=5).ids.tolist()) == sorted({*good} - {*taken})
    assert copy.stats()["subscriptions"]["logger"]["ready"] == 10
    assert copy.rewind("start", "trainer") == 10


def manage(open_buffer, storage, name, folder):
    """`storage` is what the operator types for it. `open_buffer` takes a name, and is closed in between."""
    with open_buffer(name, **SETTINGS) as buffer:
        ids = fill(buffer)
    there = f"{storage} --name '{name}'"

    def listed():
        found = typed(f"rollstore list {storage} --json").out  # other tests may have left damaged buffers
        return {each["name"]: each["size"] for each in json.loads(found)}

    assert listed()[name] == 10
    assert result_of(f"rollstore copy {there} {folder}/copy.db")["records"] == 10
    with rollstore.open(folder / "copy.db", name=name, create=False) as copy:
        assert_is_whole(copy, *ids)
    succeeds(f"rollstore snapshot {there} {folder}/saved")

    assert result_of(f"rollstore configure {there} capacity=200")["capacity"] == 200
    first, second = ids[2]
    aside = result_of(f"rollstore set-aside list {there} --reason lacking_fields")
    assert [each["id"] for each in aside] == [first, second]
    assert result_of(f"rollstore set-aside requeue {there} {first}") == {"records": 1}
    assert result_of(f"rollstore set-aside delete {there} --all --yes") == {"records": 1}
    succeeds(f"rollstore release {there} --mark start --yes")
    stats = result_of(f"rollstore stats {there}")
    assert (stats["size"], stats["marks"], stats["settings"]["capacity"]) == (11, {}, 200)

    assert "already exists" in fails(f"rollstore restore {folder}/saved {there}")
    assert "add --yes" in fails(f"rollstore destroy {there}")
    assert listed()[name] == 11
    succeeds(f"rollstore destroy {there} --yes")
    assert name not in listed()

    assert result_of(f"rollstore restore {folder}/saved {there}")["records"] == 10
    with open_buffer(name, create=False) as restored:
        assert_is_whole(restored, *ids)
        restored.destroy()
