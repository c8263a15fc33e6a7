"""The names under which datasets keep their actions, flags and numbers. `keys_named` finds them in any spelling."""

ACTIONS = ("action", "actions", "act", "acts")
REWARDS = ("reward", "rewards", "rew", "rews", "next/reward")
OBSERVATIONS = ("observation", "observations", "obs", "state", "states")
NEXT_OBSERVATIONS = tuple(f"next_{name}" for name in OBSERVATIONS)

START_FLAGS = ("episode_starts", "episode_start", "is_first")
END_FLAGS = (
    *("terminals", "terminal", "terminated", "terminateds", "terminations", "termination"),
    *("is_terminal", "is_terminals", "is_terminated"),
    *("dones", "done", "is_done", "dones_float", "next/done", "episode_done", "episode_end", "end_of_episode"),
    *("timeouts", "timeout", "is_timeout", "truncated", "truncateds", "truncations", "truncation", "is_truncated"),
    *("TimeLimit.truncated", "is_last"),
)
CONTINUE_FLAGS = ("not_done", "not_dones", "nonterminal", "nonterminals")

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
