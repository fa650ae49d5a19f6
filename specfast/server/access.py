"""Decides whom the server answers, and which of its clients may share cached text."""

import hashlib
import hmac
import ipaddress
import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import Scope

from specfast.runtime.request_state import CacheScope
from specfast.server.errors import ApiError

_SCOPE_KEY = secrets.token_bytes(16)  # Without it, nobody can work out a scope's digest.


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _keys(headers: Headers) -> list[bytes]:
    """Returns the keys that a request gives: OpenAI's bearer token, and Anthropic's header."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return [key.encode("latin-1") for key in given if key]


@dataclass(frozen=True)
class Access:
    keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    hosts: Sequence[str] = ()  # These are allowed beside the names of loopback.
    bound_name: str = ""  # The server was told to listen on this.
    on_loopback: bool = True

    def check_site(self, headers: Headers) -> None:
        """Keeps web pages out. By DNS rebinding, a page can reach loopback under its own site's name."""
        host = headers.get("host", "localhost").lower()
        name = re.sub(r":\d*$", "", host)
        any_host = "*" in self.hosts or not (self.on_loopback or self.hosts)
        if not (any_host or is_loopback(name) or name in (*self.hosts, self.bound_name)):
            raise ApiError(403, f"the Host {name[:200]!r} is not allowed: serve with --allow-host")
        origin = headers.get("origin", f"http://{host}").lower()
        if "*" not in self.origins and origin not in (*self.origins, f"http://{host}", f"https://{host}"):
            raise ApiError(403, f"the Origin {origin[:200]!r} is not allowed: serve with --allow-origin")

    def check_key(self, headers: Headers) -> None:
        known = any(hmac.compare_digest(given, key.encode()) for given in _keys(headers) for key in self.keys)
        if self.keys and not known:
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")


def cache_scope(request: Scope, cache_salt: str | None, prompt_cache_key: str | None) -> CacheScope:
    """Shares pages within a credential, a peer and a salt, and answers only among those who name a group."""

    def digest(*parts: object) -> bytes:
        return hashlib.blake2b(json.dumps(parts).encode(), digest_size=16, key=_SCOPE_KEY).digest()

    headers = Headers(scope=request)
    credential = sorted(
        {headers.get("authorization", "").split(" ", 1)[-1], headers.get("x-api-key", "")} - {""}
    )
    peer = request["client"] and request["client"][0]
    # A proxy's header can only divide a peer further, since any client can send it.
    client = credential, peer, headers.getlist("x-forwarded-for"), cache_salt
    if cache_salt:
        return CacheScope(digest(client), digest(client))
    return CacheScope(digest(client), digest(client, prompt_cache_key) if prompt_cache_key else None)
