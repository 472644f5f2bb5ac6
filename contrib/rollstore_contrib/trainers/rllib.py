"""For RLlib: offline input from a buffer, and a replay buffer for DQN."""

from rollstore_contrib.trainers._rllib_offline import RollstoreOfflineData
from rollstore_contrib.trainers._rllib_replay import RollstoreEpisodeReplayBuffer

__all__ = ["RollstoreEpisodeReplayBuffer", "RollstoreOfflineData"]
