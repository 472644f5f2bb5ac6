import pytest

import rollstore
from tests.support.rollout_scenario import SETTINGS, check_reads_and_attempts, check_reserved_room


@pytest.mark.parametrize("shards", [1, 2])
def test_budgets_attempts_and_curricula_work_through_actors(in_ray, shards):
    queue = in_ray(shards=shards, **SETTINGS)
    check_reads_and_attempts(queue)
    if shards > 1:
        with pytest.raises(rollstore.ConfigError, match="cannot reserve"):
            queue.reserve(1)
    else:
        check_reserved_room(queue, in_ray())
