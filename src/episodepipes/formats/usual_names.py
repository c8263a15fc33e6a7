"""The names under which flat files keep their flags and numbers. `keys_named` finds them in any spelling."""

from episodepipes.extending import USUAL_NAMES

ACTIONS, REWARDS = USUAL_NAMES["action"], USUAL_NAMES["reward"]
OBSERVATIONS, NEXT_OBSERVATIONS = USUAL_NAMES["observation"], USUAL_NAMES["next"]
START_FLAGS, CONTINUE_FLAGS = USUAL_NAMES["first"], USUAL_NAMES["continues"]
END_FLAGS = (*USUAL_NAMES["terminal"], *USUAL_NAMES["last"], *USUAL_NAMES["truncated"])

EPISODE_NUMBERS = (
    *("episode_index", "episode_idx", "episode_id", "episode_ids", "episode", "episode_number", "ep_id"),
    *("traj_id", "traj_ids", "trajectory_id", "collector/traj_ids"),
    *("episode_num", "episode_no", "episode_nr", "episode_indices", "ep", "ep_idx", "ep_index", "ep_num", "eps_id"),
    *("traj", "traj_idx", "traj_index", "trajectory", "trajectory_idx", "trajectory_index", "rollout_id", "demo_id"),
)
ENVIRONMENT_NUMBERS = (
    *("env", "env_id", "env_ids", "env_idx", "env_index", "env_num", "environment", "environment_id"),
    *("worker_id", "actor_id", "agent_id", "agent_index"),
)
BOUNDARIES = ("episode_ends", "indices", "episode_starts", "meta/episode_ends")
LENGTHS = ("episode_lengths", "lengths", "traj_lengths", "traj_lens", "ep_lengths", "length")
MASKS = ("collector/mask", "mask", "valid", "filled")
