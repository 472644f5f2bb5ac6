import os

import rollstore
from tests.support.managing import SETTINGS, assert_is_whole, fill, manage
from tests.support.terminal import fails, result_of, succeeds


def test_a_buffer_in_ray_can_be_managed_by_its_name(in_ray, tmp_path):
    manage(
        lambda _, **settings: in_ray(ray_namespace="run", **settings),
        "--ray-namespace run",
        in_ray.name,
        tmp_path,
    )


def test_shards_are_listed_as_one_buffer_and_copied_to_as_many(in_ray, cluster, tmp_path):
    ids, name = fill(in_ray(shards=2, **SETTINGS)), in_ray.name
    listed = [
        each for each in result_of(f"rollstore list --ray-address {cluster.address}") if each["name"] == name
    ]
    assert [(each["ray_namespace"], each["size"]) for each in listed] == [("rollstore", 10)]
    assert result_of("rollstore list --ray-namespace other") == []
    assert {each["id"] for each in result_of(f"rollstore set-aside list --ray --name {name}")} == {*ids[2]}
    assert result_of(f"rollstore export --ray --name {name} {tmp_path}/out.jsonl") == {"records": 10}
    assert "there is no buffer" in fails(f"rollstore head --ray --name {name}-absent")

    copy = f"rollstore copy --ray --name {name} {tmp_path}/copy.db --new-name {name}-copy"
    assert "shards=2" in fails(copy)
    succeeds(f"{copy} --set wrap_in_ray=true --set shards=2")
    with rollstore.open(name=f"{name}-copy", wrap_in_ray=True, create=False) as copied:
        assert_is_whole(copied, *ids)
        copied.destroy()


def test_the_snapshot_file_is_on_the_operators_machine(in_ray, tmp_path):
    in_ray().write({"x": 1})
    saved = f"memory://{os.getpid()}/saved"  # which no actor can see
    succeeds(f"rollstore snapshot --ray --name {in_ray.name} {saved}")
    succeeds(f"rollstore destroy --ray --name {in_ray.name} --yes")
    assert result_of(f"rollstore restore {saved} --ray --name {in_ray.name}")["records"] == 1
