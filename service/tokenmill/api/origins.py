"""Keeps out other sites' pages, which a browser would let call a server on its own machine or network.

A page can call across origins, which shows in `Origin`. Or it can point its own name at the server's address
(DNS rebinding) and look like the playground, which shows only in `Host`.
"""

from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.api.access import Access, is_loopback
from tokenmill.api.errors import error_response


class CheckOrigin:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._on_loopback = access.on_loopback
        self._allowed_names = {host_name(host) for host in access.allowed_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (objection := self._objection(Headers(scope=scope))):
            return await error_response(HTTPException(403, objection), scope["path"])(scope, receive, send)
        return await self._app(scope, receive, send)

    def _objection(self, headers: Headers) -> str | None:
        host, origin = headers.get("host"), headers.get("origin")
        if self._on_loopback and host and not (_is_this_machine(host) or self._allows(host)):
            return f"The Host {host[:100]!a} is not this machine. If it is your proxy's, see --allowed-host."
        if origin is None or self._is_invited(origin) or self._is_own_page(origin.lower(), headers):
            return None
        return (
            f"Pages of {origin[:100]!a} may not call this server. "
            "Name another site with --cors-origin, or the server's own name with --allowed-host."
        )

    def _allows(self, host: str) -> bool:
        return "*" in self._allowed_names or host_name(host) in self._allowed_names

    def _is_invited(self, origin: str) -> bool:
        return "*" in self._access.cors_origins or origin in self._access.cors_origins

    def _is_own_page(self, origin: str, headers: Headers) -> bool:
        # A proxy may have rewritten Host. Pages cannot set this header, and rebound ones are not given it.
        if headers.get("sec-fetch-site") == "same-origin":
            return True
        scheme, _, host = origin.partition("://")
        if host != headers.get("host", "").lower():
            return host_name(host) in self._allowed_names - {"*"}
        # A rebound page has a name, but neither a certificate that gets it here over TLS nor a key.
        unnamed = _is_address(host) or _is_this_machine(host)
        return unnamed or scheme == "https" or bool(self._access.api_keys) or self._allows(host)


def host_name(host: str) -> str:
    """Without the scheme, the port or the brackets of an IPv6 address."""
    try:
        return (urlsplit("//" + host.rpartition("://")[2]).hostname or host).removesuffix(".")
    except ValueError:
        return host


@lru_cache(64)
def _is_this_machine(host: str) -> bool:
    name = host_name(host)
    return is_loopback(name) or name.endswith(".localhost") or name in ("0.0.0.0", "::")


def _is_address(host: str) -> bool:
    try:
        ip_address(host_name(host))
    except ValueError:
        return False
    return True
