"""What holds for every request: who may connect, how large a body may be, and what a browser may do."""

from ipaddress import ip_address, ip_network

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from couchside.settings import Settings
from review.errors import answer

MAX_BODY_BYTES = 1 << 18
POLICY = "default-src 'self'; object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
_HEADERS = {
    "Content-Security-Policy": f"{POLICY}; img-src 'self' data: blob:",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
}
_HEALTH = ("/healthz", "/readyz")


class Guard:
    """Sets `request.state.address`, the user's, and `secure`, whether their side of the way has TLS."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.app, self.tls = app, bool(settings.https)
        self.proxies = [ip_network(each) for each in settings.http_proxies]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        size = 0

        async def limited() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > MAX_BODY_BYTES:
                raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES} bytes")
            return message

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                # Patient data must not stay on a shared computer's disk.
                headers["Cache-Control"] = "no-store" if scope["path"].startswith("/api") else "no-cache"
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        peer = address = scope["client"][0]
        proxied = any(ip_address(peer) in network for network in self.proxies)
        if proxied:  # a user can write anything before the entry that the proxy adds
            address = (
                ",".join(Headers(scope=scope).getlist("x-forwarded-for")).split(",")[-1].strip()[:64] or peer
            )
        elif self.proxies and not (self.tls or ip_address(peer).is_loopback or scope["path"] in _HEALTH):
            return await answer(403, "this port has no TLS: use the address of the proxy")(
                scope, receive, send
            )
        scope["state"] = {"address": address, "secure": self.tls or proxied}
        await self.app(scope, limited, with_headers)
