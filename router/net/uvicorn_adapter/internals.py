"""The internals of uvicorn that kvfold uses, and which of them the installed release lacks."""

import inspect
import pkgutil
from collections.abc import Iterator

try:
    from uvicorn.protocols.http.flow_control import FlowControl
    from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
except ImportError:  # `MISSING` then says so, and they are not used
    FlowControl = HttpToolsProtocol = RequestResponseCycle = object  # type: ignore[assignment, misc]

__all__ = ["DIRECT_CYCLE", "MISSING", "FlowControl", "HttpToolsProtocol", "RequestResponseCycle"]

_INTERNALS = {
    "uvicorn.config:Config": "load ssl",
    "uvicorn.server:Server": "on_tick server_state servers shutdown startup",
    "uvicorn.server:ServerState": "connections default_headers tasks",
    "uvicorn.protocols.http.flow_control:FlowControl": (
        "pause_reading read_paused resume_reading write_paused"
    ),
    "uvicorn.protocols.http.httptools_impl:HttpToolsProtocol": (
        "access_log access_logger app client cycle flow logger loop pause_writing scheme "
        "send_400_response server server_state shutdown transport"
    ),
    "uvicorn.protocols.http.httptools_impl:RequestResponseCycle": (
        "access_log body chunked_encoding default_headers disconnected flow keep_alive "
        "message_event more_body on_response response_complete response_started run_asgi scope "
        "transport waiting_for_100_continue"
    ),
}
_CYCLE_PARAMETERS = (  # which are passed by position
    "scope transport flow logger access_logger access_log default_headers message_event "
    "expect_100_continue keep_alive on_response"
)


def _missing_internals() -> Iterator[str]:
    """Yield each of `_INTERNALS` that its class neither defines nor uses in a method."""
    for path, names in _INTERNALS.items():
        try:
            members = vars(pkgutil.resolve_name(path))
        except (ImportError, AttributeError):
            yield path
            continue
        methods = [each.__code__ for each in members.values() if hasattr(each, "__code__")]
        known = set(members).union(*(code.co_names for code in methods))
        yield from (f"{path}.{name}" for name in names.split() if name not in known)
        if path.endswith(":RequestResponseCycle"):
            _, *parameters = inspect.signature(members["__init__"]).parameters
            if parameters != _CYCLE_PARAMETERS.split():
                yield f"{path}({_CYCLE_PARAMETERS})"


MISSING = list(_missing_internals())
DIRECT_CYCLE = None if MISSING else RequestResponseCycle  # the type that may be written to
