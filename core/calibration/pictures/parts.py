"""A message's content with pictures, as OpenAI's API has it."""

from collections.abc import Iterable
from typing import Any


def content_parts(urls: Iterable[str], text: str) -> tuple[dict[str, Any], ...]:
    """The pictures, which are data URLs, come first."""
    return *({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": text}
