"""Exports requests in Mooncake's format. Block ids are serial numbers, which reveal no token."""

from typing import IO

import msgspec

from ..log.requests import RecordedRequest, Requests


class _Line(msgspec.Struct, omit_defaults=True):
    timestamp: int
    time_unit: str
    input_length: int
    output_length: int
    block_size: int
    hash_ids: list[int]
    reply_blocks: int = 0
    model: str | None = None


class TraceWriter:
    def __init__(self, file: IO[bytes], requests: Requests) -> None:
        self._file, self._publishers = file, requests.player.publishers
        self._start: float | None = None
        self._elapsed_ms = 0

    def add(self, request: RecordedRequest) -> None:
        decision, result = request.decision, request.result
        self._start = decision.t if self._start is None else self._start
        self._elapsed_ms = max(self._elapsed_ms, round(1000 * (decision.t - self._start)))
        output_tokens = (result.output_tokens if result else None) or 0
        blocks = request.block_size, request.ids.tolist(), request.reply_blocks
        models = {pod.model for pod in self._publishers.pods.values()} | {decision.model}
        model = decision.model if len(models) > 1 else None
        line = _Line(
            self._elapsed_ms, "ms", len(request.prompt.tokens), output_tokens, *blocks, model
        )
        self._file.write(msgspec.json.encode(line) + b"\n")
