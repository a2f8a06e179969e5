"""Calling a running gateway's admin routes from the command line."""

import json
import os
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
from yarl import URL

from ..config import ConfigError, addresses
from ..router.auth import admin_key

KEY_VARIABLE = "KVFOLD_ADMIN_KEY"
TIMEOUT = aiohttp.ClientTimeout(15)  # the gateway may in turn wait for a pod, twice


class Unreachable(ConfigError):
    """The gateway gave no answer, as while it restarts."""


class NoSuchPod(ConfigError):
    pass


class GatewayClient:
    """Its calls raise `ConfigError`."""

    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        try:
            self.url = addresses.pod_url(url)
        except ValueError as error:
            raise ConfigError(f"--url: {error}") from None
        self._http, self._key = http, _key_for(self.url)

    async def get(self, path: str) -> Any:
        return await self._call("GET", path)

    async def check(self, pod: str) -> Any:
        return await self._call("GET", f"pods/{_quoted(pod)}/check")

    async def set_cordon(self, pod: str, is_cordoned: bool) -> None:
        await self._call("POST", f"pods/{_quoted(pod)}/{'cordon' if is_cordoned else 'uncordon'}")

    async def _call(self, method: str, path: str) -> Any:
        url = URL(f"{self.url}/kv/v1/{path}", encoded=True)
        headers = {"Authorization": f"Bearer {self._key}"}
        try:
            async with self._http.request(
                method, url, headers=headers, timeout=TIMEOUT, allow_redirects=False
            ) as reply:
                status, body = reply.status, await reply.read()
        except (aiohttp.ClientError, OSError) as error:
            cause = str(error) or "no answer in time"
            raise Unreachable(f"cannot reach the gateway at {self.url}: {cause}") from None
        if status == 401:
            raise ConfigError(f"{self.url} refused the admin key; set {KEY_VARIABLE} to its own")
        try:
            answer = json.loads(body)
            if status == 200:
                return answer
            message, code = answer["error"]["message"], answer["error"]["code"]
        except (ValueError, TypeError, KeyError):
            raise Unreachable(f"{self.url} answered {status}, and not as kvfold does") from None
        raise (NoSuchPod if code == "pod_not_found" else ConfigError)(f"{self.url}: {message}")


def _quoted(name: str) -> str:
    return quote(name, safe="", errors="replace")


def _key_for(url: str) -> str:
    """The variable's key, or for a gateway on this machine, the one that it has made."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key and not addresses.is_loopback(urlsplit(url).hostname or ""):
        raise ConfigError(f"set {KEY_VARIABLE} to the admin key of {url}")
    try:
        key = key or admin_key.key_file().read_text("utf-8-sig").strip()
    except (OSError, RuntimeError, ValueError) as error:
        raise ConfigError(f"set {KEY_VARIABLE}, as the key file cannot be read: {error}") from None
    if not key.isprintable():
        raise ConfigError("the admin key has a character that cannot be sent in a header")
    return key
