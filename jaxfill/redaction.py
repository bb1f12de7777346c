"""Keeps tokens and keys out of what is logged, printed or recorded about a run."""

import os
import re
from typing import Any

HIDDEN = "***"
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|KEY|KEY_ID|SECRET|PASSWORD)$", re.IGNORECASE)
_SHORTEST_SECRET = 12  # Shorter values, such as "true" or "none", are also ordinary words.
_SECRET_TEXT = re.compile(
    r"(?<=://)[^\s/\"']+(?=@)"  # A URL's user and password.
    r"|\bhf_[A-Za-z0-9]{30,}|\bsk-ant-[\w-]+"  # The hub's tokens and the Claude API's keys.
)
_URL_QUERY = re.compile(r"(://[^\s?\"']*\?)[^\s\"']+")  # A signed URL's signature is there.


def redacted(value: Any) -> Any:
    """Text, or plain JSON with its texts, without any secret of this environment or of a well-known form."""
    if isinstance(value, dict):
        return {key: redacted(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(redacted, value))
    if not isinstance(value, str):
        return value
    secrets = (os.environ[name].strip() for name in os.environ if _SECRET_VARIABLE.search(name))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            value = value.replace(secret, HIDDEN)
    return _URL_QUERY.sub(rf"\1{HIDDEN}", _SECRET_TEXT.sub(HIDDEN, value))
