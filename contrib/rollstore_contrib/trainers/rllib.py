"""For RLlib: offline input from a buffer, and a replay buffer for DQN."""

from rollstore_contrib.trainers._rllib_config import offline_config
from rollstore_contrib.trainers._rllib_nested import NestedBCModule
from rollstore_contrib.trainers._rllib_offline import RollstoreOfflineData
from rollstore_contrib.trainers._rllib_replay import RollstoreEpisodeReplayBuffer

__all__ = ["NestedBCModule", "RollstoreEpisodeReplayBuffer", "RollstoreOfflineData", "offline_config"]
