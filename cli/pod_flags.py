"""`kvfold pod-flags`."""

import sys
import time
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from ..config import ConfigError, addresses
from .logs import printable

TIER_WAIT_S, POLL_S = 2.0, 0.05  # for a tier that was started just before
REPLAY_OFFSET = 100  # leaves room for data-parallel ranks, which add their number to both ports


def pod_flags(
    tier: Annotated[
        str | None, Option(help="Use the tier at this address, even if it is not up yet.")
    ] = None,
    no_tier: Annotated[bool, Option("--no-tier", help="Use none, even if one runs.")] = False,
    key_file: Annotated[Path | None, Option(help="Holds the key of a --tier on tcp://.")] = None,
    namespace: Annotated[
        str | None, Option(help="Share chunks only with pods that have the same.")
    ] = None,
    events_port: Annotated[
        int | None,
        Option(
            min=1,
            max=addresses.MAX_PORT - REPLAY_OFFSET,
            help=f"Publish here, and replay {REPLAY_OFFSET} above, rather than on free ports.",
        ),
    ] = None,
) -> None:
    """Print a pod's flags, for `vllm serve MODEL $(kvfold pod-flags)`."""
    from ..tier import pod_flags as flags

    if tier is not None and no_tier:
        raise ConfigError("give --tier or --no-tier, not both")
    if key_file and tier is None:
        raise ConfigError("--key-file needs --tier, with a tcp:// address")
    key = str(key_file.absolute()) if key_file else None
    if tier is not None:
        tier = _checked(tier, key)
    elif not no_tier:
        tier = _find_tier()
    if tier:
        _note(f"the pod will use the tier at {tier}")
    events = replay = flags.ANY_PORT
    if events_port:
        events, replay = f"tcp://*:{events_port}", f"tcp://*:{events_port + REPLAY_OFFSET}"
    print(*flags.pod_flags(events, replay, tier, key, namespace))


def _checked(tier: str, key_file: str | None) -> str:
    from ..tier.access import key_for
    from ..tier.protocol import TierError

    try:
        address = addresses.zmq_endpoint(tier)
        key_for(address, key_file, "--key-file")
    except ValueError as error:
        raise BadParameter(str(error), param_hint="'--tier'") from None
    except TierError as error:
        raise ConfigError(str(error)) from None
    return address


def _find_tier() -> str | None:
    from ..tier.location import running_tier, usual_addresses

    deadline = time.monotonic() + TIER_WAIT_S
    while not (found := running_tier()) and time.monotonic() < deadline:
        time.sleep(POLL_S)
    if not found:
        where = " or ".join(usual_addresses())
        _note(f"no tier lets this user in at {where}, so the pod will use none")
    return found


def _note(message: str) -> None:
    print("kvfold:", printable(message), file=sys.stderr)
