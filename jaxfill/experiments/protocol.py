"""The choices on which the published procedure and the controlled one differ.

Experiments ask about a switch, never about the protocol's name, so any one can be changed alone.
"""

import dataclasses
from typing import Literal

from jaxfill.errors import JaxfillError


@dataclasses.dataclass(frozen=True)
class Protocol:
    name: str
    # Try a word bare, in other cases and as digits or spelled out, not only as given after a space.
    vary_forms: bool
    # A word with no one-token form stands as its first token, even a blank one. Otherwise it is skipped.
    first_token_fallback: bool
    # Read just before the target's first non-blank token. Otherwise, at the end of the stripped prompt.
    read_before_target: bool
    # The mouth also says a word by saying it in capitals, or by starting a spelling of several tokens.
    mouth_variants: bool
    # An item's control is the item this many places on. With None, all others are, with a p-value.
    control_offset: int | None
    # A word is no control on an item whose own words or target share a token with it.
    exclude_shared_tokens: bool
    interval: Literal["wilson", "bootstrap"]


CONTROLLED = Protocol(
    name="controlled",
    vary_forms=True,
    first_token_fallback=False,
    read_before_target=True,
    mouth_variants=True,
    control_offset=None,
    exclude_shared_tokens=True,
    interval="wilson",
)
PUBLISHED = Protocol(
    name="published",
    vary_forms=False,
    first_token_fallback=True,
    read_before_target=False,
    mouth_variants=False,
    control_offset=7,
    exclude_shared_tokens=False,
    interval="bootstrap",
)
PROTOCOLS = {protocol.name: protocol for protocol in (CONTROLLED, PUBLISHED)}


def as_protocol(protocol: str | Protocol) -> Protocol:
    if isinstance(protocol, Protocol):
        return protocol
    if protocol not in PROTOCOLS:
        raise JaxfillError(f"There is no protocol {protocol!r}. Choose from {', '.join(PROTOCOLS)}.")
    return PROTOCOLS[protocol]
