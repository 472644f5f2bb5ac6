import pytest

from tests.support.sequences import use_sequences


@pytest.mark.parametrize("shards", [1, 3])
def test_sequences_work_through_an_actor_and_across_shards(in_ray, shards):
    use_sequences(in_ray(shards=shards, seed=0))
