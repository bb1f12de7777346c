"""Keeps tokens and keys out of what is logged, printed or recorded about a run."""

import os
import re
from typing import Any

HIDDEN = "***"
_SECRET_VARIABLE = re.compile(r"((^|_)(API)?KEY(_ID)?|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_SHORTEST_SECRET = 12  # Shorter values, such as "true" or "none", are also ordinary words.
KNOWN_TOKENS = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bsk-ant-[\w-]+")  # The hub's, and the Claude API's.
URL_USER = re.compile(r"(?<=://)[^\s/\"']+(?=@)")  # With any password.
_URL_QUERY = re.compile(r"(://[^\s?\"']*\?)[^\s\"']+")  # A signed URL's signature is there.


def redacted(value: Any) -> Any:
    """Text, or plain JSON with its texts, without any secret of this environment or of a well-known form."""
    if isinstance(value, dict):
        return {key: redacted(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(redacted, value))
    if not isinstance(value, str):
        return value
    for secret in sorted(secrets_here(), key=len, reverse=True):
        value = value.replace(secret, HIDDEN)
    return _URL_QUERY.sub(rf"\1{HIDDEN}", URL_USER.sub(HIDDEN, KNOWN_TOKENS.sub(HIDDEN, value)))


def secrets_here() -> dict[str, str]:
    """Each secret of this environment, with its variable's name."""
    return {value.strip(): name for name, value in os.environ.items() if is_secret(name, value)}


def is_secret(name: str, value: str) -> bool:
    """The path of a key's file is no secret."""
    named_so = bool(_SECRET_VARIABLE.search(name))
    return named_so and len(value.strip()) >= _SHORTEST_SECRET and not os.access(value, os.F_OK)
