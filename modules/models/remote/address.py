"""A server's URL, with its secrets kept apart from all that is shown."""

import re
from base64 import b64encode
from ipaddress import ip_address
from typing import Final
from urllib.parse import unquote, urlsplit

from modules.errors import InputError

# HOST:PORT without a scheme, where the host is not also a likely name for a folder.
_HOST_AND_PORT: Final = re.compile(
    r"([^/\\@\s]*@)?(localhost|(\d+\.){3}\d+|\[[\da-f:.]+\]|([\w-]+\.)+[a-z]+):\d+([/?#].*)?", re.IGNORECASE
)


def with_scheme(name: str) -> str:
    """Return the URL that a name such as `localhost:8000` stands for. Anything else stays as it is."""
    return f"http://{name}" if _HOST_AND_PORT.fullmatch(name) else name


def is_url(name: str) -> bool:
    return with_scheme(name).lower().startswith(("http://", "https://"))


def public_name(name: str) -> str:
    """Return a model's name as it may be shown or stored: a URL loses its login and its query."""
    if not is_url(name):
        return name
    scheme, _, rest = with_scheme(name).partition("://")
    place, *tail = re.split("[?#]", rest, maxsplit=1)
    # With an @ after the ? or #, what looks like the host may be part of a password, so none of it is shown.
    return f"{scheme}://{'…' if '@' in ''.join(tail) else place.rpartition('@')[2]}"


class Address:
    """A server's base URL, and the headers that log in to it."""

    def __init__(self, url: str, key: str | None = None) -> None:
        try:
            parts = urlsplit(with_scheme(url))
            host, _ = parts.hostname, parts.port
        except ValueError:
            host = None
        if not host or "@" in parts.path:
            raise InputError("it is not a URL such as http://127.0.0.1:8000/v1. Percent-encode a password in it.")
        if parts.query or parts.fragment:
            raise InputError("a server's URL takes no query. Pass a key with --remote-key.")
        if key and not re.fullmatch("[!-~]+", key):
            raise InputError("--remote-key can hold only ASCII characters, and no spaces.")
        self.base = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/') or '/v1'}"
        self.root = self.base.removesuffix("/v1")
        self.is_loopback = _is_loopback(host)
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        login = b64encode(f"{user}:{password}".encode()).decode() if user or password else None
        self.headers = {"Authorization": f"Bearer {key}" if key else f"Basic {login}"} if key or login else {}
        self._secrets = [secret for secret in (login, key, password or user) if secret]

    def conceal(self, text: str) -> str:
        """Replace the secrets in a text, because some servers quote the key that they refuse."""
        for secret in self._secrets:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text


def _is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
