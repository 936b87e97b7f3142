"""Who may call what. Any path that is not listed as public needs a key, if there are keys."""

import hmac
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

from fastapi import Request
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.api.errors import error_response
from tokenmill.api.generated import CACHE_SCOPE

_PUBLIC = ("/health", "/ready", "/metrics", "/", "/docs", "/openapi.json")
_PUBLIC_FOLDER = "/page/"


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"  # The address that the server listens on.
    api_keys: tuple[str, ...] = ()
    admin_key: str | None = None
    cors_origins: tuple[str, ...] = ()

    def key_of(self, headers: Headers) -> str | None:
        """The known key that a request brings. The admin key, if it brings two."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        for key in filter(None, [self.admin_key, *self.api_keys]):
            if any(hmac.compare_digest(key.encode(), text.encode("latin-1")) for text in offered):
                return key
        return None

    async def require_admin(self, request: Request) -> None:
        """For the routes that download, write and delete."""
        headers = request.headers
        if self.admin_key:
            if self.key_of(headers) != self.admin_key:
                raise _unauthorized("the admin key")
            return
        host = headers.get("host", "")
        if not _is_loopback(self.host):
            raise HTTPException(403, "This route needs --admin-key when the server is not on loopback.")
        if not _is_loopback(_name_in(host)):  # A page whose name was pointed at 127.0.0.1.
            raise HTTPException(403, "Without --admin-key, this route answers only as localhost.")
        own_origin = headers.get("origin", f"http://{host}") == f"http://{host}"
        if not own_origin or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            raise HTTPException(403, "Without --admin-key, this route is closed to pages of other origins.")


def split_keys(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


class RequireKey:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and self._access.api_keys and not _is_public(scope):
            scope[CACHE_SCOPE] = self._access.key_of(Headers(scope=scope))
            if scope[CACHE_SCOPE] is None:
                return await error_response(_unauthorized("an API key"), scope["path"])(scope, receive, send)
        return await self._app(scope, receive, send)


def _is_public(scope: Scope) -> bool:
    path = scope["path"]
    return scope["method"] in ("GET", "HEAD") and (path in _PUBLIC or path.startswith(_PUBLIC_FOLDER))


def _unauthorized(key: str) -> HTTPException:
    message = f"This route needs {key}, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
    return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


def _name_in(host_header: str) -> str:
    try:
        return urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
