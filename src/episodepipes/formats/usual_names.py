"""The names that show where a file's episodes lie. `keys_named` finds them in any spelling.

They decide a file's layout before it has a schema. The names of roles are those by which the schema is inferred.
"""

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
    *("worker", "worker_id", "worker_idx", "worker_index", "env_rank", "actor_id", "actor_idx", "actor_index"),
)
RANKS = ("rank", "actor", "process", "process_id", "pid")
"""Names that may mean anything, and count as environments only if their values go round in turn."""
AGENT_NUMBERS = ("agent_id", "agent_idx", "agent_index")
RUN_NUMBERS = ("seed", "run", "run_id", "game", "game_id", "match_id", "session", "session_id")
"""Labels that stay the same within an episode, and perhaps over many."""
STEP_NUMBERS = (
    *("step", "steps", "t", "timestep", "timesteps", "step_index", "step_idx", "step_id", "step_count", "step_num"),
    *("episode_step", "ep_step", "frame_index", "frame_idx"),
)
FILLED_ROWS = ("size", "ptr", "pos", "idx", "top", "cursor", "count", "current_size", "num_stored", "insert_index")
BOUNDARIES = ("episode_ends", "indices", "episode_starts", "meta/episode_ends")
LENGTHS = tuple(
    f"{whole}{length}"
    for length in ("lengths", "lens", "length", "len")
    for whole in ("episode_", "", "traj_", "trajectory_", "ep_", "seq_", "sequence_")
)
MASKS = ("collector/mask", "mask", "valid", "filled", "attention_mask", "valid_mask", "valids", "is_valid")
