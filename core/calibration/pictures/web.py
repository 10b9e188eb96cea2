"""Fetching a picture that a row names by its web address, once the user has allowed that."""

import time
from http.client import HTTPException
from string import punctuation
from urllib import request
from urllib.error import HTTPError
from urllib.parse import quote

from bitlathe.core import __version__
from bitlathe.core.calibration.pictures.decoding import MAX_BYTES, TOO_LARGE, Undecodable

SECONDS = 30  # for one picture
_BLOCK_BYTES = 1 << 16


def is_web_address(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def without_secrets(address: str) -> str:
    """A password may stand before the host, and a signature in the query."""
    scheme, _, rest = address.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


def fetch(address: str) -> bytes:
    deadline = time.monotonic() + SECONDS
    data = bytearray()
    try:
        with _opener().open(quote(address, safe=punctuation), timeout=SECONDS) as response:
            if (response.length or 0) > MAX_BYTES:
                raise Undecodable(TOO_LARGE)
            while block := response.read1(_BLOCK_BYTES):
                data += block
                if len(data) > MAX_BYTES:
                    raise Undecodable(TOO_LARGE)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took over {SECONDS} seconds")
    except HTTPError as error:
        error.close()
        raise _failed(f"the server answers {error.code}") from None
    except OSError as error:
        raise _failed(str(getattr(error, "reason", error))) from None
    except (HTTPException, ValueError):  # whose text may quote the whole address
        raise _failed("the address or the answer is malformed") from None
    return bytes(data)


def _failed(reason: str) -> Undecodable:
    return Undecodable(f"cannot be fetched: {reason}. Check the address and the network")


def _opener() -> request.OpenerDirector:
    """The usual opener would also follow a redirect to FTP."""
    opener = request.OpenerDirector()
    opener.addheaders = [("User-Agent", f"bitlathe/{__version__}")]
    for handler in (
        request.ProxyHandler,
        request.HTTPHandler,
        request.HTTPSHandler,
        request.HTTPRedirectHandler,
        request.HTTPDefaultErrorHandler,
        request.HTTPErrorProcessor,
        request.UnknownHandler,
    ):
        opener.add_handler(handler())
    return opener
