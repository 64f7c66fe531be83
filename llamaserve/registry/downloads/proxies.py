"""Makes the system's proxy settings usable by the Hub's client. This runs in the child that asks the Hub."""

import os
import re
import urllib.request

_OTHER_SOCKS = re.compile(r"\Asocks(4a?)?://", re.IGNORECASE)


def respell_socks_proxies() -> None:
    """Rewrites `socks://` and `socks4://` as `socks5h://` in this process's environment.

    GNOME and Windows name any SOCKS proxy so. The client refuses those schemes even for a host that needs no proxy.
    """
    proxies = urllib.request.getproxies()
    if any(_OTHER_SOCKS.match(address) for address in proxies.values()):
        for scheme, address in proxies.items():  # all of them, since one variable hides the system's whole settings
            os.environ[f"{scheme}_proxy"] = _OTHER_SOCKS.sub("socks5h://", address)


def proxy_for(url: str) -> str | None:
    """Returns the host and port of the proxy that a request goes through, without any password."""
    scheme, _, rest = url.partition("://")
    proxies = urllib.request.getproxies()
    address = proxies.get(scheme) or proxies.get("all")
    if not address or urllib.request.proxy_bypass(rest.partition("/")[0]):
        return None
    return address.rpartition("@")[2].rpartition("://")[2].rstrip("/")
