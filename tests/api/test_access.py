import httpx
import pytest

from tests.server import Server, patched

# The server believes that it listens on every address, as in a container, and binds only loopback.
BEYOND_LOOPBACK = patched(
    "bind = socket.create_server",
    "socket.create_server = lambda address, family: bind(('127.0.0.1', address[1]))",
)
FOREIGN = "https://evil.example"


def status(server, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return server.http.get("/v1/models", headers=named).status_code


@pytest.mark.parametrize("headers", [{"origin": FOREIGN}, {"host": "evil.example:8000"}])
def test_a_foreign_page_reaches_no_route(server, headers):
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]]
    routes += [("get", path) for path in ("/", "/docs", "/page/api.js", "/absent")]
    replies = [server.http.request(*route, headers=headers) for route in [*routes, ("options", "/generate")]]
    assert {reply.status_code for reply in replies} == {403}
    assert all("--allowed-host" in reply.text for reply in replies)
    assert not any("access-control-allow-origin" in reply.headers for reply in replies)


def test_what_is_foreign_on_loopback(server):
    for host in ("localhost", "LocalHost.:1", "[::1]:8000", "127.0.0.2:80", "app.localhost", "0.0.0.0:8000"):
        assert status(server, host=host) == status(server, host=host, origin=f"http://{host}") == 200
    for host in ("localhost.evil.example", "127.0.0.1.evil.example", "[", "10.0.0.1"):
        assert status(server, host=host, origin=f"http://{host}", sec_fetch_site="same-origin") == 403
    for origin in ("null", "", "http://127.0.0.1:1", f"{server.url}.evil.example"):
        assert status(server, origin=origin, sec_fetch_site="same-site") == 403
    # The playground, through a TLS proxy that rewrites Host.
    assert status(server, origin="https://llm.example", sec_fetch_site="same-origin") == 200


def test_named_hosts_and_origins_are_let_in(tmp_path):
    flags = ("--allowed-host", "https://LLM.example:8443/", "--cors-origin", "https://App.example/")
    with Server(tmp_path, *flags) as server:
        assert status(server, host="llm.example") == 200
        assert status(server, host="llm.example", origin="https://llm.example") == 200
        assert status(server, origin="http://llm.example:8080") == 200
        reply = server.http.get("/v1/models", headers={"origin": "https://app.example"})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (
            200,
            "https://app.example",
        )
        assert status(server, host="app.example") == status(server, origin=FOREIGN) == 403
        assert "no key" not in server.log


def test_beyond_loopback_with_no_key(tmp_path):
    with Server(tmp_path, "--host", "0.0.0.0", command=BEYOND_LOOPBACK) as server:
        assert "open beyond this machine, with no key" in server.log
        assert (server.admin_key, server.http.get("/v1/exports").status_code) == (None, 403)
        assert status(server, host="tokenmill:8000") == 200
        for origin in ("http://localhost:9000", "http://192.168.1.5:8000", "https://llm.example"):
            assert status(server, host=origin.partition("//")[2], origin=origin) == 200
        assert status(server, origin=FOREIGN) == 403
        assert status(server, host="rebound.example:8000", origin="http://rebound.example:8000") == 403


def test_beyond_loopback_with_a_key(tmp_path):
    with Server(tmp_path, "--host", "0.0.0.0", "--api-key", "user", command=BEYOND_LOOPBACK) as server:
        assert "no key" not in server.log
        assert status(server, host="box:8000", origin="http://box:8000", x_api_key="user") == 200
        assert status(server, origin=FOREIGN, x_api_key="user") == 403


def test_only_the_printed_key_makes_an_admin(server, tmp_path):
    """A request from this machine with no forwarding header is just what a local proxy can send."""
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [(m, path) for path in paths for m in paths[path] if "Exports" in paths[path][m]["tags"][0]]
    assert len(routes) == 7
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        assert {stranger.request(*route).status_code for route in routes} == {401}
    with Server(tmp_path, "--api-key", "user") as keyed:
        assert {
            keyed.http.request(*route, headers={"x-api-key": "user"}).status_code for route in routes
        } == {401}
        assert keyed.http.get("/v1/exports", headers={"x-api-key": server.admin_key}).status_code == 401
        assert keyed.http.get("/v1/exports", headers={"x-api-key": keyed.admin_key}).status_code == 200
