import pytest

from rollstore.testing import ConformanceSuite


class TestLMDB(ConformanceSuite):
    @pytest.fixture
    def target(self, tmp_path):
        return f"lmdb:///{tmp_path}/store"
