"""What the user may say about starting a server and about verifying one. The rest is as the export was planned."""

from pydantic import Field

from bitlathe.core.settings import Settings

START_SECONDS = 3600  # the largest models load and compile for much of an hour
TOKENS = 384
MOST_PICTURES = 16


class ServerOptions(Settings):
    engine: str | None = None
    tp: int | None = Field(default=None, ge=1, le=1024)
    context: int | None = Field(default=None, ge=1, le=1 << 30)
    allow: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # the server's own, which follow the planned ones
    wait: float = Field(default=START_SECONDS, gt=0)


class VerifyOptions(Settings):
    url: str | None = None
    model: str | None = None  # its name in a server that has several
    tokens: int = Field(default=TOKENS, ge=64, le=1 << 17)  # in the longest prompt
    pictures: tuple[str, ...] = Field(default=(), max_length=MOST_PICTURES, repr=False)  # as data URLs
    as_is: bool = False  # the export was edited on purpose
    trust_tokenizer_code: bool = False
