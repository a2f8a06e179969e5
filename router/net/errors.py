"""Formats kvfold's own error responses the way that each API does."""

import json
from collections.abc import Mapping

from starlette.responses import Response

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def is_anthropic(path: str) -> bool:
    return path.endswith(("/v1/messages", "/v1/messages/count_tokens"))


class ApiError(Exception):
    """An error response that kvfold itself makes."""

    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers or {}
        self.request_id: str | None = None

    def response(self, path: str = "") -> Response:
        """Return the error in OpenAI's format, or in Anthropic's on their routes."""
        body = self._as_anthropic() if is_anthropic(path) else self._as_openai()
        headers = {**_HEADERS.get(self.status, {}), **self.headers}
        if self.request_id:
            headers["x-kvfold-request-id"] = self.request_id
        return Response(json.dumps(body), self.status, headers, "application/json")

    def _as_openai(self) -> object:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}

    def _as_anthropic(self) -> object:
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        error = {"type": _ANTHROPIC_TYPES.get(self.status, usual), "message": str(self)}
        return {"type": "error", "error": error}
