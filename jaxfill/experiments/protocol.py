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
    # Grade text by whole words, with one rule for every language. Otherwise, by prefix or substring.
    word_boundaries: bool
    # A control has the edit's norm at each layer and position, and each item draws its own.
    matched_controls: bool
    # Directions and every readout include the final norm.
    norm_gain: bool
    # Run the arms that tell a rewritten question from a copied answer.
    copy_arms: bool
    # Judge the lens's agreement on a fresh, unedited pass, before the name is said and outside the mouth.
    independent_lens_check: bool
    # Self-report counts only trials that answer yes or no. Otherwise silence counts as no.
    answered_only: bool
    # A cone's dimension is judged after removing the component that all its vectors share.
    centred_cones: bool
    # A trained probe's weights are carried back from standardised features to the residual's own basis.
    probes_in_residual_basis: bool
    # The operating dose is chosen on other items than it is tested on, and broken text is no success.
    held_out_dose: bool


CONTROLLED = Protocol(
    name="controlled",
    vary_forms=True,
    first_token_fallback=False,
    read_before_target=True,
    mouth_variants=True,
    control_offset=None,
    exclude_shared_tokens=True,
    interval="wilson",
    word_boundaries=True,
    matched_controls=True,
    norm_gain=True,
    copy_arms=True,
    independent_lens_check=True,
    answered_only=True,
    centred_cones=True,
    probes_in_residual_basis=True,
    held_out_dose=True,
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
    word_boundaries=False,
    matched_controls=False,
    norm_gain=False,
    copy_arms=False,
    independent_lens_check=False,
    answered_only=False,
    centred_cones=False,
    probes_in_residual_basis=False,
    held_out_dose=False,
)
PROTOCOLS = {protocol.name: protocol for protocol in (CONTROLLED, PUBLISHED)}


def as_protocol(protocol: str | Protocol) -> Protocol:
    if isinstance(protocol, Protocol):
        # A changed copy must not pass for the original in tables and figures.
        changed = PROTOCOLS.get(protocol.name, protocol) != protocol
        return dataclasses.replace(protocol, name=f"modified {protocol.name}") if changed else protocol
    if protocol not in PROTOCOLS:
        raise JaxfillError(f"There is no protocol {protocol!r}. Choose from {', '.join(PROTOCOLS)}.")
    return PROTOCOLS[protocol]
