"""GR-1's LMDB: a pickle for each key and step, with JPEGs within those of the cameras."""

from episodepipes.extending import DataError
from episodepipes.formats.common.known_format import Arrangement, Found
from episodepipes.formats.lmdb.columns import kinds_of_key
from episodepipes.formats.lmdb.format import Lmdb
from episodepipes.formats.lmdb.handles import get_values

_CAMERAS = ("rgb_static", "rgb_gripper")
_KEYS = {name: name + "_{step}" for name in (*_CAMERAS, "abs_action", "rel_action", "robot_obs", "scene_obs")}
_KEYS |= {name: name + "_{episode}" for name in ("inst", "inst_token", "inst_emb")}


class Gr1(Lmdb):
    """The only LMDB whose keys are known, so it is taken for any, and refuses the others with their keys."""

    layout, title, sign = "gr1", "GR-1's LMDB", "data.mdb"
    also_reads = r"lock\.mdb$"

    def arrange(self, found: Found) -> Arrangement:
        if None in get_values(file := found.files[0], [b"cur_step", b"cur_episode_0"]):
            raise DataError(f"{file}: is not GR-1's LMDB, so give read_lmdb its key templates; {kinds_of_key(file)}.")
        firsts = get_values(file, [template.format(step=0, episode=0).encode() for template in _KEYS.values()])
        keys = {name: _KEYS[name] for name, first in zip(_KEYS, firsts, strict=True) if first}
        jpegs = {name: ("pickle", "jpeg") for name in _CAMERAS if name in keys}
        markers = {"episode_key": "cur_episode_{step}", "last_step_key": "cur_step"}
        format = found.configure(self, keys=keys, codecs=jpegs, **markers)
        return Arrangement(self.title, found.files, format, may_skip_files=False)


GR1 = Gr1(_KEYS)
