"""Decoders that wait where they stopped. Opening one costs as much as decoding dozens of small frames."""

import threading
from contextlib import AbstractContextManager
from itertools import chain

from episodepipes.extending import PerProcess, Session
from episodepipes.formats.video.decoder import Decoder
from episodepipes.formats.video.index import Video

_MEMORY = 256 * 2**20  # for the waiting decoders of one process; two may always wait


def _cost(video: Video) -> int:
    """A guess at a decoder's memory: its tables, its index, and the frames that it may refer to."""
    frames = min(video.length // len(video.firsts) + 1, 16)
    return 2 * 2**20 + 40 * video.length + 2 * frames * video.height * video.width


def _opening_cost(video: Video) -> int:
    """How many frames cost as much as opening a decoder, which reads the video's whole index."""
    return 32 + video.length // 250


class Pool(AbstractContextManager["Pool"]):
    """The most recently used decoders."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[Decoder, bool] = {}  # whether someone will want to go on from its place
        self._of_video: dict[Video, list[Decoder]] = {}
        self._size = 0

    def take(self, video: Video, step: int) -> Decoder:
        """The decoder nearest before the step, or else one that has nothing to lose by seeking, or a new one."""
        with self._lock:
            own = self._of_video.get(video, [])
            near = max((d for d in own if d.leads_to(step)), key=lambda d: d.step, default=None)
            decoder = near or next((d for d in own if not self._waiting[d]), None)
            if decoder is None:
                return Decoder(video)
            self._remove(decoder)
            return decoder

    def put(self, decoder: Decoder) -> None:
        with self._lock:
            self._waiting[decoder] = decoder.past_key >= _opening_cost(decoder.video)
            self._of_video.setdefault(decoder.video, []).append(decoder)
            self._size += _cost(decoder.video)
            while self._size > _MEMORY and len(self._waiting) > 2:
                self._drop(self._choose_to_drop())

    def _choose_to_drop(self) -> Decoder:
        """An idle one, and first one that was opened only because two threads wanted its video at once."""
        idle = [decoder for decoder, wanted in self._waiting.items() if not wanted]
        spare = (decoder for decoder in idle if len(self._of_video[decoder.video]) > 1)
        return next(chain(spare, idle, self._waiting))

    def _remove(self, decoder: Decoder) -> None:
        del self._waiting[decoder]
        self._of_video[decoder.video].remove(decoder)
        if not self._of_video[decoder.video]:
            del self._of_video[decoder.video]
        self._size -= _cost(decoder.video)

    def _drop(self, decoder: Decoder) -> None:
        self._remove(decoder)
        decoder.close()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            for decoder in list(self._waiting):
                self._drop(decoder)


_casual = PerProcess(Pool)  # serves columns that are indexed outside a pipe


def pool_of(session: Session) -> Pool:
    return session.keep("decoders", Pool) if session.in_pipe else _casual.get()
