"""The way out of the workers' namespace: an HTTP proxy that listens inside, and connects outside.

HTTPS passes through it unread. If the user has a proxy, this one hands its requests on to that.
"""

import base64
import contextlib
import socket
import threading
import urllib.request
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import SplitResult, unquote, urlsplit

_SECONDS_TO_CONNECT = 30
_SECONDS_BETWEEN_LOOKS = 0.05  # At whether the proxy is to close.
_CHUNK_BYTES = 1 << 20


class Proxy:
    """Serves `listener` in the background."""

    def __init__(self, listener: socket.socket) -> None:
        self._server = ThreadingHTTPServer(listener.getsockname(), _Relay, bind_and_activate=False)
        self._server.socket.close()
        self._server.socket = listener
        serve = self._server.serve_forever
        threading.Thread(target=serve, args=[_SECONDS_BETWEEN_LOOKS], daemon=True).start()

    def environment(self) -> dict[str, str]:
        """Sends all requests here, even those for localhost, which is another one inside."""
        url = f"http://127.0.0.1:{self._server.socket.getsockname()[1]}"
        lower = {"http_proxy": url, "https_proxy": url, "all_proxy": url, "no_proxy": ""}
        return lower | {name.upper(): value for name, value in lower.items()}

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Relay(BaseHTTPRequestHandler):
    """Reads the head of one request, and from then on only copies bytes."""

    rbufsize = 0  # What follows the head must stay in the socket.

    def relay(self) -> None:
        is_tunnel = self.command == "CONNECT"
        target = urlsplit(f"https://{self.path}" if is_tunnel else self.path)
        try:
            users_proxy = _users_proxy_for(target)
            next_hop = users_proxy or target
            address = next_hop.hostname, next_hop.port or 80
            outside = socket.create_connection(address, _SECONDS_TO_CONNECT)
        except (OSError, ValueError) as error:
            return self.send_error(HTTPStatus.BAD_GATEWAY, ascii(str(error)))

        with outside:
            outside.settimeout(None)
            if users_proxy:
                self._send_head(outside, self.path, _credentials(users_proxy))
            elif is_tunnel:
                self.send_response_only(HTTPStatus.OK)
                self.end_headers()
            else:
                path = target._replace(scheme="", netloc="").geturl()
                self._send_head(outside, path or "/", {})
            threading.Thread(target=_copy, args=(self.connection, outside), daemon=True).start()
            _copy(outside, self.connection)

    do_CONNECT = do_DELETE = do_GET = do_HEAD = do_OPTIONS = do_PATCH = do_POST = do_PUT = relay

    def _send_head(self, outside: socket.socket, path: str, headers: dict[str, str]) -> None:
        if self.command != "CONNECT":  # The client's next request may be for another host.
            del self.headers["Connection"]
            headers = headers | {"Connection": "close"}
        fields = [f"{name}: {value}" for name, value in (*self.headers.items(), *headers.items())]
        lines = [f"{self.command} {path} {self.request_version}", *fields, "", ""]
        outside.sendall("\r\n".join(lines).encode("latin-1"))

    def log_message(self, *_: object) -> None:
        pass


def can_pass_on_to_users_proxies() -> bool:
    """It speaks plain HTTP to them, and no SOCKS."""
    proxies = urllib.request.getproxies()
    urls = [proxies[kind] for kind in ("http", "https", "all") if kind in proxies]
    return all(_split(url).scheme == "http" for url in urls)


def _split(proxy: str) -> SplitResult:
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}")


def _users_proxy_for(target: SplitResult) -> SplitResult | None:
    proxies = urllib.request.getproxies()
    url = proxies.get(target.scheme) or proxies.get("all")
    if not url or urllib.request.proxy_bypass(target.netloc):
        return None
    proxy = _split(url)
    if proxy.scheme != "http":
        raise ValueError(f"A {proxy.scheme} proxy needs --port_protection gate")
    return proxy


def _credentials(proxy: SplitResult) -> dict[str, str]:
    if not proxy.username:
        return {}
    pair = unquote(f"{proxy.username}:{proxy.password or ''}")
    return {"Proxy-Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


def _copy(source: socket.socket, destination: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while chunk := source.recv(_CHUNK_BYTES):
            destination.sendall(chunk)
    with contextlib.suppress(OSError):
        destination.shutdown(socket.SHUT_WR)
