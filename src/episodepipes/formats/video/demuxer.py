"""One video stream of a file, as packets, and what PyAV's errors mean."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import Any

from episodepipes.extending import CodecError, DataError, File, Session
from episodepipes.formats.common.errors import placeholder
from episodepipes.formats.common.picture_checks import MOST_PIXELS, check_pixels
from episodepipes.formats.hdf5.watched import Watched
from episodepipes.formats.video import versions
from episodepipes.libraries import av

# Other formats include playlists, which would make FFmpeg open whatever files and URLs they name.
_OPTIONS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "none"}
_LIMIT = {"max_pixels": str(MOST_PIXELS)}  # for the decoders that probe the file, and for frames that claim a new size

Packet = Any


class Demuxer:
    """Usable while `attached`. In between it keeps its place, and holds memory but no descriptor or thread."""

    def __init__(self, file: File, number: int) -> None:
        self.source, self._number = Watched(file), number
        self._container: Any = None
        self.stream: Any = None

    @contextmanager
    def attached(self, session: Session | None = None) -> Iterator[None]:
        """Every error names the file, and closes the container."""
        file = self.source.file
        try:
            with self._reading(session):
                try:
                    yield
                except (av.error.DecoderNotFoundError, av.error.PatchWelcomeError, NotImplementedError) as error:
                    raise self._no_codec() from error
                except av.FFmpegError as error:  # some are OSErrors, which would pass for a failure of storage
                    if isinstance(error, MemoryError):
                        raise
                    raise DataError(f"{file}: the video is damaged ({error.strerror}).") from error
                except DataError as error:
                    raise DataError(f"{file}: {error}.") from error.__cause__
        except BaseException:
            self.close()
            raise

    def _reading(self, session: Session | None) -> AbstractContextManager[None]:
        return self.source.attached(session)

    def open(self) -> None:
        self.close()
        self.source.seek(0)
        try:
            self._container = av.open(
                self.source, "r", options=_LIMIT, container_options=_OPTIONS, **versions.open_options()
            )
        except av.FFmpegError as error:
            self.source.seek(0)
            other = f"not an MP4, MOV, Matroska, WebM or AVI video, or damaged ({error.strerror})"
            raise DataError(placeholder(self.source.read(64)) or other) from error
        cover = av.stream.Disposition.attached_pic
        streams = [stream for stream in self._container.streams.video if not stream.disposition & cover]
        if self._number >= len(streams):
            raise DataError(f"stream={self._number} is asked for, but it has {len(streams)} video streams")
        self.stream = streams[self._number]
        if self.stream.codec_context is None:
            raise self._no_codec()
        check_pixels(self.stream.codec_context.height, self.stream.codec_context.width)
        for other_stream in self._container.streams:
            if other_stream is not self.stream:
                versions.pass_over(other_stream)
        self._prepare_codec()

    def _prepare_codec(self) -> None:
        self.stream.codec_context.thread_count = 1  # the workers are the parallelism
        # Left to itself, a decoder paints over damage. H.264's marks such frames, and if told to stop instead,
        # it also stops at the sound key frames of open groups.
        strict = {} if self.stream.codec_context.name == "h264" else {"err_detect": "crccheck+explode"}
        self.stream.codec_context.options = _LIMIT | strict

    def _no_codec(self) -> CodecError:
        context = self.stream and self.stream.codec_context
        return CodecError(
            f"{self.source.file}: this build of PyAV has no decoder for the video's codec"
            f"{f' ({context.name})' if context else ''}. That is not damage: install a PyAV that has one, "
            "or convert the video to H.264."
        )

    def packets(self) -> Iterator[Packet]:
        """The packets from here to the end."""
        for packet in self._container.demux(self.stream):
            if packet.is_corrupt:
                raise DataError(f"the video is cut short or damaged at byte {packet.pos}")
            if packet.size:
                yield packet

    def first_key(self) -> int:
        """The place of the first packet that the file's index calls a key frame, or -1. Starts anew."""
        try:
            self._container.seek(-(2**40), stream=self.stream, backward=False)
            return next((packet.pos for packet in self.packets()), -1)
        except av.FFmpegError:
            return -1
        finally:
            self.open()

    def packets_from(self, place: int, time: int | None) -> Iterator[Packet]:
        """The packets from the one at byte `place`. `time` is only a hint, as formats differ on where a seek lands.

        Without one it starts anew, which gives just the times that it gave when first opened.
        """
        if self.stream is None or time is None:
            self.open()
        if time is not None:
            try:
                self._container.seek(time, stream=self.stream)
            except av.FFmpegError:
                self.open()
        for _ in range(2):
            packets = self.packets()
            first = next((packet for packet in packets if packet.pos >= place), None)
            if first is not None and first.pos == place:
                return chain([first], packets)
            self.open()
        raise DataError(f"the video is damaged: no frame starts at byte {place:,}, where its index has one")

    def close(self) -> None:
        if self._container is not None:
            self._container.close()
        self._container = self.stream = None
