"""Decodes base64 and data URLs, as clients really write them."""

import base64
import binascii
from urllib.parse import unquote, unquote_to_bytes

BASE64_PIECE = 64 << 10  # characters that are decoded in one call, during which no other thread runs
STANDARD_DIGITS = bytes.maketrans(b"-_=", b"+/!")  # padding is an error anywhere but at the end
SPACES = " \t\r\n\f"


class BadData(ValueError):
    """The message names the cause."""


def base64_bytes(text: str) -> bytes:
    text, pieces, rest = text.rstrip(f"={SPACES}"), [], b""
    try:
        for start in range(0, len(text), BASE64_PIECE):
            digits = rest + text[start : start + BASE64_PIECE].encode().translate(STANDARD_DIGITS, SPACES.encode())
            whole = len(digits) // 4 * 4
            pieces.append(base64.b64decode(digits[:whole], validate=True))
            rest = digits[whole:]
        return b"".join([*pieces, base64.b64decode(rest + b"=" * (-len(rest) % 4), validate=True)])
    except binascii.Error:
        raise BadData("its base64 is damaged or cut short") from None


def data_url_bytes(url: str) -> bytes:
    header, comma, body = url.partition(",")
    if not comma or header[:5].lower() != "data:":
        raise BadData("it has no data")
    return base64_bytes(unquote(body)) if header.rstrip().lower().endswith("base64") else unquote_to_bytes(body)
