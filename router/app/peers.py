"""Starting from a running gateway's index."""

import asyncio
import logging
import ssl

import aiohttp

from ...config import Settings
from ...indexer.core import snapshot

log = logging.getLogger(__name__)

CONNECT_S, SILENCE_S, WHOLE_S = 3.0, 10.0, 120.0


async def fetch_snapshot(
    settings: Settings, admin_key: str, trust: ssl.SSLContext
) -> snapshot.Snapshot | None:
    """Return the snapshot of the first peer that gives one, or None, as for the first replica."""
    headers = {"Authorization": f"Bearer {admin_key}"}
    timeout = aiohttp.ClientTimeout(WHOLE_S, connect=CONNECT_S, sock_read=SILENCE_S)
    async with aiohttp.ClientSession(headers=headers, timeout=timeout) as http:
        for peer in settings.peer:
            try:
                url = f"{peer}/kv/v1/snapshot"
                async with http.get(url, ssl=trust, allow_redirects=False) as reply:
                    if reply.status in (401, 403):
                        raise ValueError("it refused us; replicas need the same `admin_key`")
                    reply.raise_for_status()
                    found = await asyncio.to_thread(snapshot.decode, await reply.read())
            except (aiohttp.ClientError, OSError, ValueError) as error:
                log.warning("no snapshot from %s: %s", peer, str(error) or "no answer in time")
            else:
                log.info("took a snapshot of %d publishers from %s", len(found.pods), peer)
                return found
    return None
