import pytest

from rollstore.testing import check

pytestmark = pytest.mark.xdist_group("ray")


def test_updates_filters_and_marks_match_the_model_through_the_adapter(cluster, new_storage):
    report = check(new_storage("sqlite") | {"wrap_in_ray": True}, only=["model_changes"])
    assert [result.outcome for result in report.results] == ["passed"], str(report)
