"""Items in tokens, and the panels within which they serve as each other's controls."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Bool

from jaxfill.errors import JaxfillError
from jaxfill.experiments import tokens
from jaxfill.experiments.protocol import Protocol
from jaxfill.experiments.sets import Item
from jaxfill.text.tokenizer import Tokenizer

# Each official set fits in one panel. Larger sets are split, so that the work grows only as fast as the set.
PANEL_ITEMS = 128


@dataclasses.dataclass(frozen=True)
class Word:
    text: str
    read_as: list[int]  # The tokens by which a lens reads it. With none, it is skipped.
    said_as: list[int]  # Those by which the mouth says it.


@dataclasses.dataclass(frozen=True)
class Probe:
    index: int
    item: Item
    ids: list[int]  # They end at the position that is read.
    words: list[Word]
    target: Word | None


@dataclasses.dataclass(frozen=True)
class Panel:
    """The words of `members` are scored on all `prompts`, of which their own come first."""

    family: str
    members: list[Probe]
    prompts: list[Probe]
    is_control: Bool[np.ndarray, "prompt word"]

    @property
    def words(self) -> list[Word]:
        return [word for probe in self.members for word in probe.words]


def prepare(
    tokenizer: Tokenizer, family: str, items: Sequence[Item], protocol: Protocol, opening: Sequence[int] = ()
) -> list[Probe]:
    """A chat template's `opening` takes the place of any BOS."""

    @functools.cache
    def word(text: str) -> Word:
        names = tokens.spellings(text, protocol, arithmetic=family == "order-ops")
        read_as = tokens.word_tokens(tokenizer, names, protocol)
        variants = tokens.opening_tokens(tokenizer, names) if protocol.mouth_variants else []
        return Word(text, read_as, list(dict.fromkeys(read_as + variants)))

    probes, replaced = [], len(tokenizer.encode("")) if opening else 0
    for index, item in enumerate(items):
        try:
            ids, target = _read_point(tokenizer, family, item, protocol, word)
            ids = [*opening, *ids[replaced:]]
            probes.append(Probe(index, item, ids, list(map(word, item.intermediates)), target))
        except JaxfillError as error:
            raise JaxfillError(f"{item.place}: {error}") from error
    return probes


def _read_point(
    tokenizer: Tokenizer, family: str, item: Item, protocol: Protocol, word: Callable[[str], Word]
) -> tuple[list[int], Word | None]:
    if family == "poetry":
        return tokens.through_last_newline(tokenizer, item.prompt, protocol), None
    ids, opening = tokens.before_target(tokenizer, item.prompt, item.target, protocol)
    if item.target is None or not opening:
        return ids, None
    target = word(item.target.strip())
    return ids, dataclasses.replace(target, said_as=opening + target.said_as)


def panels(family: str, probes: Sequence[Probe], protocol: Protocol, seed: int) -> Iterator[Panel]:
    count, offset = len(probes), protocol.control_offset
    order = np.random.default_rng(seed).permutation(count) if offset is None else np.arange(count)
    for part in np.array_split(order, -(-count // PANEL_ITEMS)):
        members = sorted(part.tolist())
        hosts = [] if offset is None else [(index - offset) % count for index in members]
        prompts = list(dict.fromkeys(members + hosts))
        words = [word for index in members for word in probes[index].words]
        owners = np.array([index for index in members for _ in probes[index].words])
        rows = np.array(prompts)[:, None]
        is_control = rows != owners
        if offset is not None:
            is_control &= (rows + offset) % count == owners
        if protocol.exclude_shared_tokens:
            is_control &= np.array([_unrelated(probes[index], words) for index in prompts])
        yield Panel(family, [probes[i] for i in members], [probes[i] for i in prompts], is_control)


def _unrelated(probe: Probe, words: Sequence[Word]) -> list[bool]:
    own = {token for word in (*probe.words, probe.target) if word for token in word.read_as}
    return [own.isdisjoint(word.read_as) for word in words]
