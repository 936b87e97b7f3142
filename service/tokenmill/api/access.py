"""Who may call what. Any path that is not listed as public needs a key, if there are keys."""

import hmac
from collections.abc import Hashable
from dataclasses import dataclass
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.api.errors import error_response

_PUBLIC = ("/health", "/ready", "/metrics", "/", "/docs", "/openapi.json")
_PUBLIC_FOLDER = "/page/"
_CLIENT = "tokenmill.client"


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"  # The address that the server listens on.
    api_keys: tuple[str, ...] = ()
    admin_key: str | None = None
    cors_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.host)

    def key_of(self, headers: Headers) -> str | None:
        """The known key that a request brings. The admin key, if it brings two."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        for key in filter(None, [self.admin_key, *self.api_keys]):
            if any(hmac.compare_digest(key.encode(), text.encode("latin-1")) for text in offered):
                return key
        return None

    def require_admin(self, headers: Headers) -> None:
        """Only a key will do: a proxy on this machine can make any request look just like a local one."""
        if not self.admin_key:
            raise HTTPException(403, "This route needs --admin-key when the server is not on loopback.")
        if self.key_of(headers) != self.admin_key:
            raise _unauthorized("the admin key (from --admin-key, or else printed at start-up)")


def split_keys(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def split_origins(text: str) -> tuple[str, ...]:
    """In the form that browsers send."""
    return tuple(origin.lower().removesuffix("/") for origin in split_keys(text))


def client_of(scope: Scope) -> Hashable:
    """The key that a request came with. None where there are no keys."""
    return scope.get(_CLIENT)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class RequireKey:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and self._access.api_keys and not _is_public(scope):
            scope[_CLIENT] = self._access.key_of(Headers(scope=scope))
            if scope[_CLIENT] is None:
                return await error_response(_unauthorized("an API key"), scope["path"])(scope, receive, send)
        return await self._app(scope, receive, send)


def _is_public(scope: Scope) -> bool:
    path = scope["path"]
    return scope["method"] in ("GET", "HEAD") and (path in _PUBLIC or path.startswith(_PUBLIC_FOLDER))


def _unauthorized(key: str) -> HTTPException:
    message = f"This route needs {key}, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
    return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
