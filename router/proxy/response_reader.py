"""Reads one response as it passes, for its first token, its id, its usage and any failure."""

import time
from collections.abc import Callable

from ...cext.net.scanning import ChunkScanner
from ..engines.failures import Failure, failure_in
from ..engines.usage import UsageReader, shows_a_token
from ..routing.interface import Routing
from ..routing.messages import Route, RouteRequest

COMMENT = ord(":")  # starts a stream's keep-alive, which is no sign of progress


class ResponseReader(ChunkScanner):
    """It `is_steady` once only its usage is still looked for."""

    usage: UsageReader

    def __init__(self, request: RouteRequest, route: Route, router: Routing) -> None:
        ChunkScanner.__init__(self, UsageReader())
        self.route, self.stage = route, request.stage
        self.has_failed = self.has_body = self.has_token = False
        self.first_token_at: float | None = None  # of a stream
        self.find_id: Callable[[bytes], bool] | None = None  # gets chunks until it returns True
        self._request, self._router = request, router
        self._streams = request.streams and request.stage != "prefill"

    @property
    def is_sound(self) -> bool:
        return self.status < 300 and not self.has_failed

    def read(self, chunk: bytes) -> None:
        if self.is_steady:
            return self._router.note_output(self.route, chunk != b"" and chunk[0] != COMMENT)
        self._router.note_output(self.route, False)
        self.has_body = True
        if self.is_sound and self._request.uses_engine:
            self._read_start(chunk)
        return None

    def skip_body(self) -> None:
        """The body goes to the client without passing through kvfold."""
        self.has_token = True
        self._router.lose_sight(self.route)

    def failure_at_end(self) -> Failure | None:
        """The failure with which a response that began well has ended, if any."""
        if not (self.is_sound and self._request.uses_engine):
            return None
        return failure_in(self.last_bytes(), is_stream=self._streams)

    def _read_start(self, chunk: bytes) -> None:
        if self.find_id and self.find_id(chunk):
            self.find_id = None
        if not self.has_token:
            if not chunk or (self._streams and not shows_a_token(chunk, self._request.api)):
                return
            self.has_token, self.first_token_at = True, time.monotonic() if self._streams else None
            self._router.first_token(self.route)
        self.is_steady = self.find_id is None
