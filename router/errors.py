"""What can go wrong with a request."""

import json

from starlette.responses import Response

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class RenderError(Exception):
    """A request's token ids cannot be known here. The message never quotes the request."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason  # one of a few fixed words, fit for a metric's label


class ApiError(Exception):
    """A refusal by kvfold itself, answered in OpenAI's shape."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    def response(self) -> Response:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = {"message": str(self), "type": kind, "param": None, "code": self.code}
        headers = _HEADERS.get(self.status)
        return Response(json.dumps({"error": error}), self.status, headers, "application/json")
