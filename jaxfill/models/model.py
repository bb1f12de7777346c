"""The model as users hold it: texts in, activations and continuations out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float

from jaxfill.errors import JaxfillError
from jaxfill.models.attention import entry_shapes
from jaxfill.models.cache import Cache, Entries
from jaxfill.models.config import ModelConfig
from jaxfill.models.decoder import Decoder, Pass, Taps, forward
from jaxfill.models.edit_map import Edit, Extent, PlacedEdit, is_traced, place
from jaxfill.models.fingerprint import Fingerprint
from jaxfill.models.generation import Generation, Progress, Sampler, decode
from jaxfill.models.layers import Frame, Unembedding
from jaxfill.models.mesh import on_cpu, readable, to_host
from jaxfill.models.output import Output
from jaxfill.models.prompts import Prompts, padded, token_rows
from jaxfill.models.selection import (
    Indices,
    Selection,
    bucket,
    per_row,
    random_streams,
    resolve,
    resolve_layers,
)
from jaxfill.text.tokenizer import Tokenizer

_WORTH_A_SHAPE = 1.5e9
_MOST_CUT_ON_HOST = 64 * 2**20  # Bytes.


class Origin(Protocol):
    """What a model needs from its checkpoint besides weights. The properties are read on first use."""

    quantized: str | None  # The format that `jaxfill convert` rounded the fingerprinted weights to, if any.

    @property
    def name(self) -> str: ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def fingerprint(self) -> Fingerprint: ...


@dataclass(frozen=True)
class _Batch:
    """New tokens, at positions `starts` to `ends` of each row."""

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    frame: Frame
    edits: tuple[PlacedEdit, ...]
    past: Cache | None
    capacity: int
    edits_go_on: bool


class Model:
    """Made by `jaxfill.load`."""

    def __init__(self, decoder: Decoder, origin: Origin) -> None:
        self.decoder = decoder
        self.origin = origin

    def __repr__(self) -> str:
        return f"<Model {self.name}: {self.config.layers} layers of width {self.config.embed}, {self.dtype}>"

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def tokenizer(self) -> Tokenizer:
        return self.origin.tokenizer

    @property
    def config(self) -> ModelConfig:
        return self.decoder.config

    @property
    def mesh(self) -> Mesh:
        return self.decoder.mesh

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.decoder.dtype)

    @property
    def streamed(self) -> bool:
        return not self.decoder.layers.resident

    def encode(self, prompts: Prompts, *, continuing: bool = False) -> list[np.ndarray]:
        """Each prompt's token ids. Text gets one BOS, if the model has one, unless it is `continuing` a cache."""
        return token_rows(
            prompts,
            lambda text: self.tokenizer.encode(text, bos=not continuing),
            self.config.vocab,
            allow_empty=continuing,
        )

    def padded_length(self, length: int, rows: int) -> int:
        """A CPU compiles a shape in less time than it takes to compute the padding of a large batch."""
        products = rows * self.config.layers * 12 * self.config.embed**2  # For each position.
        closely = not self.decoder.layers.fused and on_cpu(self.mesh) and products > _WORTH_A_SHAPE
        return bucket(length, least=4, per_doubling=8) if closely else bucket(length)

    def unembed(self, residuals: Float[ArrayLike, "*batch embed"]) -> Float[Array, "*batch vocab"]:
        """The final norm, the head and any soft cap, in float32."""
        if np.shape(residuals)[-1:] != (self.config.embed,):
            raise JaxfillError(
                f"Residuals end in an axis of {self.config.embed}, unlike {np.shape(residuals)}."
            )
        return readable(_unembed(self.decoder.unembedding, residuals), self.mesh)

    def run(
        self,
        prompts: Prompts,
        *,
        edits: Edit | Sequence[Edit] = (),
        cache: Cache | bool = True,
        layers: Indices | None = None,
        positions: Selection | None = None,
        logits: bool = True,
        residuals: bool = False,
        embeddings: bool = False,
        attention: bool = False,
        attention_outputs: bool = False,
        mlp_outputs: bool = False,
        experts: bool = False,
        edit_norms: bool = False,
    ) -> Output:
        """One forward pass, which keeps only what is asked for, at the chosen `layers` and `positions`.

        Positions are absolute; negative ones count from each row's end. `cache` is a cache to continue
        from, or whether to return a new one.
        """
        if experts and self.config.moe is None:
            raise JaxfillError(f"{self.name} has no experts.")
        asked = {
            "residuals": residuals,
            "embeddings": embeddings,
            "attention": attention,
            "attention_outputs": attention_outputs,
            "mlp_outputs": mlp_outputs,
            "experts": experts,
            "expert_weights": experts,
            "edit_norms": edit_norms,
        }
        batch = self._batch(prompts, _past(cache), edits, 0)
        kept_layers = resolve_layers(layers, self.config.layers)
        index = _kept_tokens(batch, positions)
        count = max(map(len, index))
        width = batch.ids.shape[1] if positions is None else count if count < 8 else bucket(count)
        taps = self._taps([name for name in asked if asked[name]], kept_layers, padded(index, width, -1))
        tapped, new_cache = self._forward(batch, taps, logits, cache is not False)
        unpadded = {name: _unpadded(name, value, count, batch.ends.max()) for name, value in tapped.items()}
        return Output(
            tuple(batch.ends.tolist()),
            kept_layers,
            self.config.layers,
            self.config.embed,
            from_start=positions is None and batch.past is None,
            edits_all_seen=not batch.edits_go_on
            and not any(np.delete(edit.gate, kept_layers, 0).any() for edit in batch.edits),
            cache=new_cache,
            **readable(unpadded, self.mesh),
        )

    def generate(
        self,
        prompts: Prompts = "",
        *,
        max_tokens: int = 16,
        edits: Edit | Sequence[Edit] = (),
        cache: Cache | bool | None = True,
        temperature: float = 0.0,
        seed: int | Sequence[int] = 0,
        stop: Sequence[int] | None = None,
    ) -> Generation:
        """Continues each prompt, greedily unless `temperature` is positive.

        A row ends at a token in `stop`: by default the model's end tokens, while `()` always gives `max_tokens`.
        One `seed` gives each row its own random stream; a list gives each row that seed's first stream.
        `cache` is a cache to continue from or, as in `run`, whether to return a new one.
        """
        if max_tokens < 1 or not 0 <= temperature < np.inf:
            raise JaxfillError("max_tokens must be at least 1, and temperature a number from 0 up.")
        batch = self._batch(prompts, _past(cache), edits, max_tokens)
        rows = len(batch.ids)
        sampler = self._sampler(rows, temperature, seed, stop)
        _, prefilled = self._forward(batch, self._taps([], (), np.zeros((rows, 0), np.int32)), False, True)
        assert prefilled is not None
        if prefilled.last_residual is None:
            raise JaxfillError(
                "An edited, spliced or truncated cache needs some new text in every row before generating."
            )
        tokens = np.zeros((rows, bucket(max_tokens)), np.int32)
        start: Any = (np.int32(0), tokens, batch.ends, np.ones(rows, bool), np.True_)
        progress = Progress(*start, prefilled.last_residual, prefilled.entries)  # type: ignore[call-arg]
        # Edits that end with the prompt would only slow every step.
        going_on = tuple(edit for edit in batch.edits if _covers_from(edit, batch.ends))
        done = decode(self.decoder, progress, np.int32(max_tokens), sampler, going_on, cache is not False)
        finite, tokens, lengths = to_host((done.finite, done.tokens, done.lengths))
        if not finite:
            raise JaxfillError(
                "The logits are not finite, so nothing can be generated. Is an edit too strong?"
            )
        kept: Any = None if cache is False else Cache(done.cache, done.last_residual, tuple(lengths.tolist()))
        return Generation(
            [row[:count].tolist() for row, count in zip(tokens, lengths - batch.ends, strict=True)],
            kept,
            lambda ids: self.tokenizer.decode(ids),
        )

    def _batch(
        self, prompts: Prompts, past: Cache | None, edits: Edit | Sequence[Edit], to_generate: int
    ) -> _Batch:
        config, rows = self.config, self.encode(prompts, continuing=past is not None)
        if past is not None:
            _check_cache(past, config, self.dtype)
            rows *= len(past.lengths) if len(rows) == 1 else 1
        starts = np.array(past.lengths if past else [0] * len(rows), np.int32)
        if len(starts) != len(rows):
            raise JaxfillError(
                f"There are {len(rows)} prompts for a cache of {len(starts)} rows; `fork` it first."
            )
        counts = np.array([len(row) for row in rows], np.int32)
        ends, stops = starts + counts, starts + counts + to_generate
        if stops.max() > config.context:
            raise JaxfillError(
                f"Prompt {stops.argmax()} needs {stops.max()} tokens, "
                f"but {self.name} has a context of {config.context}."
            )
        ids = padded(rows, self.padded_length(int(counts.max()), len(rows)))
        # From the padded length, so that the two sizes change together and compile once.
        capacity = bucket(int(stops.max()) if past else ids.shape[1] + to_generate)
        offsets: Any = np.arange(ids.shape[1], dtype=np.int32)
        frame = Frame(offsets + starts[:, None], offsets < counts[:, None], self.mesh)
        extent, listed = (
            Extent(starts, ends, stops, capacity),
            [edits] if isinstance(edits, Edit) else edits or (),
        )
        placed = [place(edit, config.layers, config.embed, extent) for edit in listed]
        go_on = any(goes_on for _, goes_on in placed)
        return _Batch(ids, starts, ends, frame, tuple(edit for edit, _ in placed), past, capacity, go_on)

    def _taps(self, names: list[str], layers: tuple[int, ...], index: Any) -> Taps:
        slots: Any = np.full(self.config.layers, len(layers), np.int32)
        slots[list(layers)] = np.arange(len(layers))
        return Taps(tuple(names), len(layers) if names else 0, slots, index)

    def _forward(
        self, batch: _Batch, taps: Taps, logits: bool, keep_cache: bool
    ) -> tuple[Entries, Cache | None]:
        past, capacity = batch.past, batch.capacity if keep_cache else None
        the_pass = Pass(batch.frame, batch.edits, taps)
        tapped, entries, last = forward(
            self.decoder, batch.ids, the_pass, past and past.entries, capacity, logits
        )
        if past is not None and (empty := batch.starts == batch.ends).any():
            last = (
                None
                if past.last_residual is None
                else jax.numpy.where(empty[:, None], past.last_residual, last)
            )
        return tapped, None if entries is None else Cache(entries, last, tuple(batch.ends.tolist()))

    def _sampler(self, rows: int, temperature: float, seed: Any, stop: Sequence[int] | None) -> Sampler:
        vocab = self.config.vocab
        ends = self.tokenizer.eos_ids if stop is None else resolve(stop, vocab, "stop token ids")
        fields: Any = np.float32(temperature), random_streams(seed, rows), np.isin(np.arange(vocab), ends)
        return Sampler(*fields)


def _past(cache: Any) -> Cache | None:
    if not isinstance(cache, Cache | bool | None):
        raise JaxfillError(
            f"`cache` takes a cache, such as `out.cache`, and not this {type(cache).__name__}."
        )
    return cache if isinstance(cache, Cache) else None


def _check_cache(cache: Cache, config: ModelConfig, dtype: np.dtype) -> None:
    found = {
        name: (len(stored), *stored.shape[3:], stored.dtype.name) for name, stored in cache.entries.items()
    }
    wanted = {
        name: (config.layers, *shape, dtype.name) for name, shape in entry_shapes(config.attention).items()
    }
    if found != wanted:
        raise JaxfillError(
            f"This cache is another model's: it holds {found}, and this model's hold {wanted}."
        )


def _covers_from(edit: PlacedEdit, starts: np.ndarray) -> bool:
    return bool((edit.gate & (np.arange(edit.gate.shape[2]) >= starts[:, None])).any())


def _kept_tokens(batch: _Batch, positions: Selection | None) -> list[np.ndarray]:
    """Per row, the chosen positions as indices into its new tokens."""
    if positions is None:
        return [np.arange(count) for count in batch.ends - batch.starts]
    index = []
    for row, chosen in enumerate(per_row(positions, len(batch.ids), "positions")):
        index.append(resolve(chosen, batch.ends[row], f"positions of prompt {row}") - batch.starts[row])
        if (index[-1] < 0).any():
            raise JaxfillError(
                f"Positions before {batch.starts[row]} of row {row} are in the cache, not in this run."
            )
    return index


def _unpadded(name: str, value: Array, count: int, keys: int) -> Array:
    leading = (slice(None),) * (1 if name in ("logits", "embeddings") else 2)
    index: Any = (..., slice(count), slice(keys)) if name == "attention" else (*leading, slice(count))
    if is_traced(value) or len(value.devices()) > 1 or value.nbytes > _MOST_CUT_ON_HOST:
        return value[index]
    # A device would compile a slice for every new length.
    cut = np.asarray(value)[index]
    return value if cut.shape == value.shape else jax.device_put(cut, value.sharding)


_unembed = jax.jit(Unembedding.__call__)
