"""One pass over all that concerns sequences, for buffers whose engine runs in another process."""

import threading

import numpy as np

from rollstore import Batch
from rollstore.units import Episodes, Slices, Window
from rollstore_contrib.hindsight import Hindsight


def use_sequences(buffer):
    """Step `t` of environment `e` has the number 10 e + t, and all four episodes have three steps."""
    t, env = np.mgrid[:3, :4]
    n = 10 * env + t
    obs, next_obs = (
        {"achieved_goal": (n + k)[..., None], "desired_goal": np.full((3, 4, 1), -1)} for k in (0, 1)
    )
    block = {"n": n, "obs": obs, "next_obs": next_obs, "reward": n * 0.0, "truncated": t == 2}
    buffer.write(Batch.from_block(block, [(e, "agent") for e in range(4)]))

    batch = buffer.sample(8, strategy="fifo", unit=Slices(2, stride=2, pad=True, burn_in=1), timeout=0)
    assert sorted(batch["n"].tolist()) == [
        [10 * e + t for t in times] for e in range(4) for times in ([0, 0, 1], [1, 2, 2])
    ]
    assert (buffer.get(batch.step_ids[batch.mask()])["n"] == batch["n"][batch.mask()]).all()
    assert buffer.update(batch.step_ids, {"state": np.where(batch.mask(), -batch["n"], 99)}) == 12
    buffer.update_priorities(batch.step_ids, np.where(batch.mask(), batch["n"], np.nan))
    (stored,) = buffer.scan(12)
    assert (stored["state"] == -stored["n"]).all() and (stored.priorities == stored["n"]).all()

    batch = buffer.sample(30, strategy="prioritized", unit=Window({"n": [0], "state": [1, 2]}))
    assert (batch.mask("state") == (batch["n"] % 10 + [1, 2] < 3)).all()

    unpicklable = threading.Lock()
    batch = buffer.sample(
        300, unit=Hindsight(lambda now, goals, _: unpicklable and (now - goals)[:, 0], ratio=1)
    )
    assert set(zip(batch["n"] % 10, -batch["reward"], strict=True)) == {
        (t, k) for t in range(3) for k in range(3 - t)
    }

    scans = [list(buffer.scan(3, unit=Episodes(), shuffle=True, seed=1, offset=offset)) for offset in (0, 1)]
    whole, resumed = ([unit["n"].tolist() for part in scan for unit in part.units()] for scan in scans)
    assert sorted(whole) == n.T.tolist() and resumed == whole[1:]
    windows = np.concatenate([part.ids for part in buffer.scan(5, unit=Slices(2))])
    assert len(windows) == 8 and (np.diff(windows) > 0).all()

    summary = buffer.summary("n")
    np.testing.assert_allclose(list(summary.values()), [12, n.mean(), n.std(), 0, 32])
    assert buffer.summary("obs.achieved_goal")["max"].tolist() == [32]
    assert (buffer.clear(), len(buffer), buffer.summary("n")["count"]) == (12, 0, 0)
    buffer.write(Batch({"n": env[0]}), episode=env[0])
    assert len(set(next(buffer.scan(4)).episodes)) == 4
