"""The content security policy and related headers: even injected markup cannot make the page call another host."""

from typing import Final

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

_CONTENT_POLICY: Final = (
    "default-src 'self' data: blob:",
    "script-src 'self' 'unsafe-inline' 'unsafe-eval'",  # Gradio compiles its components' scripts in the browser
    "style-src 'self' 'unsafe-inline'",
    "object-src 'none'",
    "form-action 'self'",
    "frame-ancestors 'self'",
)
_HEADERS: Final = {
    "Content-Security-Policy": "; ".join(_CONTENT_POLICY),
    "Cross-Origin-Resource-Policy": "same-origin",  # an <img> on another site sends no Origin
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # else a link in a reply is looked up unasked
}


def with_policy(send: Send) -> Send:
    """Wrap an ASGI `send` to add the headers to every response."""

    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            for name, value in _HEADERS.items():
                headers.append(name, value)
        await send(message)

    return sending
