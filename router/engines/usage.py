"""Finding `usage` and the first token in a reply as it passes, without parsing the rest."""

from typing import NamedTuple

from ...cext.net.scanning import UsageScanner


class Usage(NamedTuple):
    """What a successful reply said. What it did not say is None."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    stream_events: int = 0  # only if it had no usage; there is about one for each token


class UsageReader(UsageScanner):
    __slots__ = ()

    def usage(self) -> Usage | None:
        """The reply's usage, or None if the pod sent an error or nothing."""
        if not self.has_succeeded:
            return None
        if not (counts := self.counts()):
            return Usage(stream_events=self.events)
        prompt, cached, output = counts
        # Only a stream's last usage has `cached_tokens`, so an earlier one has not left out a zero.
        return Usage(prompt, cached, output) if self.is_whole or cached is not None else Usage()

    def so_far(self) -> Usage:
        """What a reply has said, even one that was cut short. A first event's zero is left out."""
        usage = Usage(*self.counts() or ())
        is_said = usage.prompt_tokens is not None and (self.is_whole or usage.output_tokens)
        return usage if is_said else Usage()

    def has_final_usage(self) -> bool:
        usage = self.usage()
        return usage is not None and usage.prompt_tokens is not None


def shows_a_token(chunk: bytes, api: str | None) -> bool:
    """Whether the chunk has output, unlike a keep-alive or a response's first two events."""
    if api == "responses":
        return b"response.output_" in chunk
    return not chunk.startswith(b":") or b"data:" in chunk
