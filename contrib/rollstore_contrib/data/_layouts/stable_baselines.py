"""The expert files of Stable-Baselines' `generate_expert_traj`, which mark where episodes start."""

from collections.abc import Iterator

import numpy as np

from rollstore_contrib.data import Layout, Steps, Table


class StableBaselines(Layout):
    def read_table(self, table: Table) -> Iterator[Steps] | None:
        starts = table.find("episode_starts")
        if starts is None or not table.find("actions") or np.size(table.first[starts]) != 1:
            return None
        obs = table.first.get("obs")
        if isinstance(obs, str) and obs.lower().endswith((".jpg", ".jpeg", ".png")):
            table.source.warn("obs holds the paths of images, as the file does, and not their pixels.")
        return (Steps(columns, {"episode_start": starts}) for columns in table.columns())
