"""Reads a file that a request holds as a data URL or as plain base64."""

import base64
import re
from urllib.parse import unquote_to_bytes

from llamaserve.core.errors import InvalidRequest

_ADDRESS = re.compile(r"(?i)[a-z][a-z0-9+.-]*:|[~.\\]|.{1,500}\.[a-z]{3,4}$")
_CHARSET = re.compile(r"""(?i)\s*data:[^,]*;\s*charset=["']?([^;,"']{1,100})""")
_URL_ESCAPES = {"%2B": "+", "%2F": "/", "%3D": "=", "%0A": "", "%0D": ""}
_URL_ALPHABET = bytes.maketrans(b"-_", b"+/")
_SEND_DATA = "Send the file's bytes in base64, or as a data URL such as data:image/png;base64,iVBOR..."


def file_bytes(source: str) -> bytes:
    """Returns the file's bytes. The caller starts each error's message with the file's name."""
    source = source.strip()
    if source[:5].lower() == "data:":
        header, _, source = source.partition(",")  # its media type is often wrong, and the file tells its own
        if "base64" not in header.lower() and header.lower().startswith("data:text/"):
            return unquote_to_bytes(source)
        for escape, character in _URL_ESCAPES.items():
            source = source.replace(escape, character).replace(escape.lower(), character)
    elif _ADDRESS.match(source):
        raise InvalidRequest(f"is a URL or a path, and this server fetches no URL and reads no file. {_SEND_DATA}")
    try:
        digits = source.encode("ascii").translate(_URL_ALPHABET, delete=b" \t\r\n").rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise InvalidRequest(f"is not valid base64, or is cut short. {_SEND_DATA}") from None


def charset(source: str) -> str | None:
    """Returns the encoding that a data URL names, if it names one."""
    found = _CHARSET.match(source)
    return found[1] if found else None
