"""MineRL: a folder for each episode, with a log of its ticks and a video that began some frames earlier."""

from episodepipes.formats.common.known_format import Arrangement, Found, Partner
from episodepipes.formats.npz.format import Npz
from episodepipes.formats.tables.format import Tables
from episodepipes.formats.video.format import Videos

_FRAMES = Partner("recording.mp4", Videos("pov"), {"align": "end", "shorten": False, "max_cut": 1})


class MineRlRelease(Npz):
    layout, title, sign = "minerl", "MineRL", "rendered.npz"
    suffixes = ("/rendered.npz",)
    also_reads = r"recording\.mp4$"
    stands_in = ".*"
    companions = ("minerl", "npz", "video", "table")  # the recording that it was made from may lie beside it

    def arrange(self, found: Found) -> Arrangement:
        return Arrangement(self.title, found.files, found.configure(self, length_from="reward"), partner=_FRAMES)


class MineRlRecording(Tables):
    layout, title, sign = "minerl", "MineRL", "univ.json"
    suffixes = ("/univ.json",)
    also_reads = r"recording\.mp4$"
    stands_in = ".*"
    companions = ("npz", "video", "table")

    def arrange(self, found: Found) -> Arrangement:
        return Arrangement(self.title, found.files, found.configure(self, records="tick"), partner=_FRAMES)
