"""`jaxfill.fit`: the mean over prompts of each layer's Jacobian."""

import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from typing import Any

import jax
import numpy as np

import jaxfill
from jaxfill import processes, stopping
from jaxfill.errors import JaxfillError
from jaxfill.files import PathLike
from jaxfill.lens.chunks import Chunks, choose_chunks, streamed_groups
from jaxfill.lens.lens import Lens
from jaxfill.lens.provenance import Estimator, Provenance
from jaxfill.lens.recipe import MAX_TOKENS, SKIP_FIRST
from jaxfill.lens.running_mean import RunningMean, prompt_hash
from jaxfill.lens.saved_fit import SavedFit
from jaxfill.lens.sweep import Group, sweep
from jaxfill.models.footprint import prompt_bytes
from jaxfill.models.mesh import free_memory_each
from jaxfill.models.model import Model
from jaxfill.models.selection import Indices, bucket, resolve_layers
from jaxfill.progress import progress_bar
from jaxfill.text.corpus import load_corpus

logger = logging.getLogger(__name__)

CONVERGENCE_WINDOW = 10


def fit(
    model: Model,
    texts: Iterable[str] | Iterable[Sequence[int]] | None = None,
    *,
    prompts: int | None = None,
    offset: int = 0,
    max_tokens: int = MAX_TOKENS,
    skip_first: int = SKIP_FIRST,
    layers: Indices | None = None,
    target_layer: int = -1,
    converge: float | None = None,
    min_prompts: int = 100,
    out: PathLike | None = None,
    overwrite: bool = False,
    corpus_name: str | None = None,
    progress: bool = True,
) -> Lens:
    """Fits a Jacobian lens from `layers` (default: all earlier ones) to `target_layer`.

    It uses `prompts` usable `texts` (default: the built-in corpus) from `offset` on, each cut to `max_tokens`.
    With `converge`, it stops once it has `min_prompts` and the last ten moved the mean by less than that on average.
    With `out`, it saves the lens there, and the same call resumes after a kill.
    """
    (target,) = resolve_layers(target_layer, model.config.layers)
    sources = list(range(target)) if layers is None else sorted(resolve_layers(layers, model.config.layers))
    if not sources or sources[-1] >= target:
        raise JaxfillError(f"Source layers must come before the target layer, {target}.")
    if skip_first < 0 or not skip_first + 2 <= max_tokens <= model.config.context:
        raise JaxfillError(
            f"With skip_first={skip_first}, max_tokens must be from {max(skip_first, 0) + 2} to {model.config.context}."
        )
    if (prompts is not None and prompts < 1) or offset < 0 or (converge is not None and not converge > 0):
        raise JaxfillError("`prompts` and `converge` must be positive, and `offset` cannot be negative.")
    usable = _usable_prompts(model, load_corpus() if texts is None else texts, max_tokens, skip_first)
    rows = _chosen_prompts(usable, offset, prompts, skip_first)
    processes.require_same("prompts", lambda: list(map(prompt_hash, rows)))
    estimator = Estimator(
        max_tokens=max_tokens, skip_first=skip_first, dtype=model.dtype.name, quantized=model.origin.quantized
    )
    lens = _empty_lens(
        model, sources, target, estimator, corpus_name or ("builtin" if texts is None else "given texts")
    )

    def has_converged(made: Provenance) -> bool:
        if (
            converge is None
            or len(made.prompt_hashes) < min_prompts
            or len(made.changes) < CONVERGENCE_WINDOW
        ):
            return False
        return bool(np.mean(made.changes[-CONVERGENCE_WINDOW:]) < converge)

    def is_complete(lens: Lens) -> bool:
        return lens.provenance.prompts == len(rows) or has_converged(lens.provenance)

    saved = None if out is None else SavedFit(out)
    with saved.exclusive() if saved else contextlib.nullcontext():
        if saved:
            lens = saved.earlier(lens, [prompt_hash(row) for row in rows], is_complete, overwrite)
        if lens.provenance.finished:
            return lens.bound_to(model)
        mean = RunningMean(lens, model.mesh, on_host=model.streamed)
        unsaved = False

        def whole_state() -> Lens:
            nonlocal unsaved
            unsaved = False
            return mean.lens()

        def stop_if_asked() -> None:
            """Within a wave the mean is not whole, so SIGTERM waits for its end if earlier waves would be lost."""
            if not unsaved:
                stopping.check()

        waves = _fit_in_waves(model, mean, rows, sources, target, estimator, progress, stop_if_asked)
        with stopping.deferred(), contextlib.closing(waves):
            while mean.provenance.prompts != len(rows) and not has_converged(mean.provenance):
                next(waves)
                unsaved = saved is not None
                if saved and mean.provenance.prompts != len(rows):
                    saved.save_state(whole_state, now=stopping.requested())
                    stopping.check()
            lens = mean.lens(finished=True, converged=has_converged(mean.provenance))
            if saved:
                saved.finish(lens)
        return lens.bound_to(model)


def _usable_prompts(model: Model, texts: Iterable, max_tokens: int, skip_first: int) -> Iterator[np.ndarray]:
    if isinstance(texts, str | os.PathLike):
        raise JaxfillError("`texts` is a list of texts. To fit on a file, pass jaxfill.load_corpus(path).")
    warned = False
    for number, text in enumerate(texts):
        if not isinstance(text, Sized):
            raise JaxfillError(f"Text {number} is {text!r}, which is neither a text nor a list of token ids.")
        prompt: Any = text
        if len(prompt) and len(row := model.encode([prompt])[0][:max_tokens]) >= skip_first + 2:
            yield row
        elif not warned:
            warned = True
            logger.warning("Skipping text %d, and any other of under %d tokens.", number, skip_first + 2)


def _chosen_prompts(
    usable: Iterator[np.ndarray], offset: int, count: int | None, skip_first: int
) -> list[np.ndarray]:
    rows = list(itertools.islice(usable, offset, count and offset + count))
    if not rows:
        after = f" after the first {offset}" if offset else ""
        raise JaxfillError(f"No text{after} has the {skip_first + 2} tokens that a fit needs.")
    if count and len(rows) < count:
        logger.warning("The corpus has only %d usable prompts, not %d.", len(rows), count)
    if repeats := len(rows) - len(set(map(prompt_hash, rows))):
        logger.warning("%d prompts repeat earlier ones, which makes the split-half error too low.", repeats)
    return rows


def _empty_lens(model: Model, sources: list[int], target: int, estimator: Estimator, corpus: str) -> Lens:
    provenance = Provenance(
        model=model.name,
        fingerprint=model.origin.fingerprint,
        estimator=estimator,
        corpus=corpus,
        prompts=0,
        skip_first=estimator.skip_first,
        finished=False,
        software={
            "jaxfill": jaxfill.__version__,
            "jax": jax.__version__,
            "device": model.mesh.local_devices[0].device_kind,
        },
    )
    zeros = dict.fromkeys(sources, np.zeros((model.config.embed,) * 2, np.float32))
    return Lens(zeros, target, provenance, zeros)


def _fit_in_waves(
    model: Model,
    mean: RunningMean,
    rows: list[np.ndarray],
    sources: list[int],
    target: int,
    estimator: Estimator,
    show: bool,
    after_block: Callable[[], Any],
) -> Generator[None, None, None]:
    """Adds the prompts that `mean` lacks, yielding after each wave: the prompts that share a pass over the layers."""
    config, mesh, skip_first = model.config, model.mesh, estimator.skip_first
    first, blocks, replicas = len(mean.provenance.prompt_hashes), target - sources[0], mesh.shape["data"]
    most_live = max(map(len, rows)) - 1 - skip_first
    free = free_memory_each(mesh) - model.decoder.layers.passing_bytes
    platform = mesh.local_devices[0].platform

    checked: set[Chunks] = set()

    def group(start: int) -> Group:
        members = rows[start : start + replicas]
        live = min(bucket(max(map(len, members)) - 1 - skip_first), most_live)
        chunks = choose_chunks(config, live, skip_first, mesh.shape, free, platform)
        # Each shape is a program of its own, and a compiler's fault can be in just one.
        is_new = chunks not in checked
        checked.add(chunks)
        return Group(members, chunks, checked=is_new)

    held = prompt_bytes(config, most_live, skip_first, mesh.shape, model.dtype.itemsize)
    if held > free:
        raise JaxfillError(
            f"One prompt's gradients need {held / 1e9:.1f} GB on each device, and {max(free, 0) / 1e9:.1f} GB is "
            "free. Use --stream, a larger --mesh or a lower --max_tokens."
        )
    wave = replicas * (streamed_groups(held, free) if model.streamed else 1)
    with progress_bar("Fitting", len(rows), "prompt", initial=first, show=show) as bar:

        def block_done(prompts: float) -> None:
            bar.update(prompts)
            after_block()

        for start in range(first, len(rows), wave):
            members = rows[start : start + wave]
            groups = [group(at) for at in range(start, start + len(members), replicas)]
            advance = functools.partial(block_done, len(members) / len(groups) / blocks)
            for layer, owner, jacobians in sweep(model, groups, sources, target, skip_first, advance):
                mean.add(layer, jacobians, len(owner.prompts))
            mean.close(members, max(each.check_error for each in groups))
            yield
