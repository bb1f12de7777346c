"""`jaxfill.tune`: the tuned lens of Belrose et al. (2023), an affine map a layer, trained to predict the output."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Generator, Iterable, Sequence

import jax
import numpy as np
from jaxtyping import Float, Int

import jaxfill
from jaxfill import files, processes
from jaxfill.errors import JaxfillError
from jaxfill.files import PathLike
from jaxfill.lens.lens import Lens
from jaxfill.lens.lens_files import TORCH_SUFFIXES
from jaxfill.lens.merging import difference
from jaxfill.lens.provenance import Estimator, Provenance, Tuning
from jaxfill.lens.readout import transport
from jaxfill.lens.running_mean import prompt_hash
from jaxfill.lens.saved_fit import SavedFit
from jaxfill.lens.tuned_training import mean_divergences, train
from jaxfill.models import host_memory
from jaxfill.models.batching import batches
from jaxfill.models.mesh import free_memory_each
from jaxfill.models.model import Model
from jaxfill.models.selection import Indices, resolve_layers
from jaxfill.progress import progress_bar
from jaxfill.text.corpus import load_corpus

logger = logging.getLogger(__name__)

SKIP_FIRST = 1  # The first position is an attention sink, whose residual is unlike any other.
MAX_TOKENS = 128
HELD_OUT_EVERY = 10
BATCH_TOKENS = 128
MAX_EPOCHS = 1000
_COPIES_IN_TRAINING = 12  # A matrix and Adam's two moments, with room for a step's own arrays.


def tune(
    model: Model,
    texts: Iterable[str] | Iterable[Sequence[int]] | None = None,
    *,
    prompts: int | None = None,
    max_tokens: int | None = None,
    layers: Indices | None = None,
    epochs: int = 1,
    learning_rate: float = 0.1,
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
    corpus_name: str | None = None,
    progress: bool = True,
) -> Lens:
    """Trains a tuned lens for `layers` (default: all but the last) and, with `out`, saves it there.

    It takes the first `prompts` distinct `texts` (default: the built-in corpus), each cut to `max_tokens` (default:
    128), and holds out a tenth. `lens.provenance.tuning` has each layer's KL on those, before and after training.
    With `out`, the same call after a kill keeps the layers that were finished.
    """
    last, context = model.config.layers - 1, model.config.context
    sources = list(range(last)) if layers is None else sorted(resolve_layers(layers, model.config.layers))
    if not sources or sources[-1] == last:
        raise JaxfillError(f"The layers to tune must come before the last, {last}.")
    max_tokens = min(MAX_TOKENS, context) if max_tokens is None else max_tokens
    if not SKIP_FIRST < max_tokens <= context:
        raise JaxfillError(f"max_tokens must be from {SKIP_FIRST + 1} to {context}.")
    if not (1 <= epochs <= MAX_EPOCHS and 0 < learning_rate < np.inf and seed >= 0):
        raise JaxfillError(
            f"epochs must be from 1 to {MAX_EPOCHS}, learning_rate above 0, and seed from 0 up."
        )
    rng = np.random.default_rng(seed)
    rows = _distinct_prompts(model, load_corpus() if texts is None else texts, prompts, max_tokens)
    rows = [rows[index] for index in rng.permutation(len(rows))]
    processes.require_same("prompts", lambda: list(map(prompt_hash, rows)))
    kept = len(rows) - max(len(rows) // HELD_OUT_EVERY, 1)
    tokens = sum(map(len, rows[:kept]))
    order = np.concatenate([rng.permutation(tokens - SKIP_FIRST * kept) for _ in range(epochs)])
    steps = np.resize(order, (-(-len(order) // BATCH_TOKENS), BATCH_TOKENS))

    planned = Provenance(
        model=model.name,
        fingerprint=model.origin.fingerprint,
        estimator=Estimator(
            rule="tuned",
            max_tokens=max_tokens,
            skip_first=SKIP_FIRST,
            dtype=model.dtype.name,
            quantized=model.origin.quantized,
        ),
        corpus=corpus_name or ("builtin" if texts is None else "given texts"),
        prompts=kept,
        skip_first=SKIP_FIRST,
        prompt_hashes=tuple(map(prompt_hash, rows[:kept])),
        tokens=tokens,
        finished=False,
        software={"jaxfill": jaxfill.__version__, "jax": jax.__version__},
        tuning=Tuning(
            epochs=epochs,
            steps=len(steps),
            learning_rate=learning_rate,
            seed=seed,
            held_out_hashes=tuple(map(prompt_hash, rows[kept:])),
            logit_lens_kl={},
            held_out_kl={},
        ),
    )
    if out is not None and files.path(out).suffix.lower() in TORCH_SUFFIXES:
        raise JaxfillError("A .pt file cannot hold a tuned lens. Choose a name such as tuned.safetensors.")
    lens, saved = Lens({}, last, planned), None if out is None else SavedFit(out)
    with saved.exclusive() if saved else contextlib.nullcontext():
        if saved:
            lens = saved.stored(functools.partial(_objection, lens, sources), overwrite) or lens
        if not lens.provenance.finished:
            trained = _train(model, lens, rows, sources, steps, progress)
            with contextlib.closing(trained):
                while not lens.provenance.finished:
                    lens = next(trained)
                    if saved and not lens.provenance.finished:
                        saved.save_state(lambda: lens, now=True)  # noqa: B023  Called at once.
            if saved:
                saved.finish(lens)
    tuning = _tuning(lens)
    if worse := [layer for layer in sources if tuning.held_out_kl[layer] >= tuning.logit_lens_kl[layer]]:
        logger.warning(
            "On held-out text, layers %s are no better than the logit lens. Use more text or a lower learning rate.",
            worse,
        )
    return lens.bound_to(model)


def _distinct_prompts(model: Model, texts: Iterable, count: int | None, max_tokens: int) -> list[np.ndarray]:
    """A repeat could fall on both sides of the split, and make the held-out KL too low."""
    if isinstance(texts, str):
        raise JaxfillError("`texts` is a list of texts. To tune on a file, pass jaxfill.load_corpus(path).")
    rows: dict[str, np.ndarray] = {}
    for text in itertools.takewhile(lambda _: count is None or len(rows) < count, texts):
        if len(text) and len(row := model.encode([text])[0][:max_tokens]) > SKIP_FIRST:
            rows.setdefault(prompt_hash(row), row)
    if len(rows) < 2:
        raise JaxfillError(f"Tuning needs two different prompts, so as to hold one out, and has {len(rows)}.")
    if count and len(rows) < count:
        logger.warning("The corpus has only %d different prompts, not %d.", len(rows), count)
    return list(rows.values())


def _tuning(lens: Lens) -> Tuning:
    assert lens.provenance.tuning is not None
    return lens.provenance.tuning


def _objection(empty: Lens, sources: list[int], stored: Lens, is_output: bool) -> str | None:
    """A saved state has the first layers, and not all of them."""
    expected = sources if is_output else sources[: min(len(stored.layers), len(sources) - 1)]
    layers = dict.fromkeys(expected, np.empty(0))
    if found := difference(stored, dataclasses.replace(empty, jacobians=layers)):
        return found
    ours, theirs = _tuning(empty), _tuning(stored)
    for name in ("epochs", "learning_rate", "seed"):
        if getattr(theirs, name) != getattr(ours, name):
            return f"{name} is {getattr(theirs, name)} in one and {getattr(ours, name)} in the other"
    prompts = [(lens.provenance.prompt_hashes, _tuning(lens).held_out_hashes) for lens in (empty, stored)]
    if prompts[0] != prompts[1]:
        return f"the prompts differ (it has {stored.provenance.prompts} from {stored.provenance.corpus})"
    logger.info("%d of the %d layers are tuned already.", len(stored.layers), len(sources))
    return None


def _train(
    model: Model,
    lens: Lens,
    rows: list[np.ndarray],
    sources: list[int],
    steps: Int[np.ndarray, "step token"],
    show: bool,
) -> Generator[Lens, None, None]:
    """Adds the layers that `lens` lacks, a group at a time. The tokens after those in `steps` are held out."""
    last, split, rate = model.config.layers - 1, steps.max() + 1, _tuning(lens).learning_rate
    missing = sources[len(lens.layers) :]
    residuals = dict(zip([*missing, last], _residuals(model, rows, [*missing, last]), strict=True))
    trained_on = {layer: array[:split] for layer, array in residuals.items()}
    held_out = {layer: array[split:] for layer, array in residuals.items()}
    free = free_memory_each(model.mesh)
    together = max(free // (_COPIES_IN_TRAINING * 4 * model.config.embed**2), 1)
    with progress_bar("Tuning", len(steps), "step", show=show) as bar:
        for group in (missing[start : start + together] for start in range(0, len(missing), together)):
            inputs = [trained_on[layer] for layer in group]
            translators = train(
                model, inputs, trained_on[last], steps, rate, lambda n: bar.update(n / len(missing))
            )
            for layer, translator in zip(group, translators, strict=True):
                lens.jacobians[layer], lens.biases[layer] = translator.affine()
            # Through the readout's own transport, so that the figures describe the lens that is stored.
            read = [transport(each, layer, held_out[layer]) for layer in group for each in (None, lens)]
            divergences = mean_divergences(model, read, held_out[last], BATCH_TOKENS)
            if not np.isfinite(divergences).all():
                raise JaxfillError("The tuned lens is not finite. Try a lower learning rate, or float32.")
            _tuning(lens).logit_lens_kl.update(zip(group, map(float, divergences[0::2]), strict=True))
            _tuning(lens).held_out_kl.update(zip(group, map(float, divergences[1::2]), strict=True))
            made = lens.provenance.model_copy(update={"finished": group[-1] == sources[-1]})
            yield dataclasses.replace(lens, provenance=made)


def _residuals(
    model: Model, rows: list[np.ndarray], layers: list[int]
) -> Float[np.ndarray, "layer token embed"]:
    """All are kept on the host, so that even a streamed model runs over the text only once."""
    starts = np.cumsum([0, *(len(row) - SKIP_FIRST for row in rows)])
    shape = (len(layers), int(starts[-1]), model.config.embed)
    needed = np.prod(shape) * model.dtype.itemsize
    free = min(processes.from_each(host_memory.available()))
    if needed > free * 0.75:
        raise JaxfillError(
            f"The residuals of {shape[1]:,} tokens at {len(layers)} layers take {needed / 1e9:.1f} GB, and "
            f"{free / 1e9:.1f} GB of memory is free. Use fewer prompts or layers."
        )
    residuals = np.empty(shape, model.dtype)
    for indices in batches(model, [len(row) for row in rows]):
        out = model.run([rows[i] for i in indices], layers=layers, residuals=True, logits=False, cache=False)
        for index, own in zip(indices, np.asarray(out.residuals).swapaxes(0, 1), strict=True):
            residuals[:, starts[index] : starts[index + 1]] = own[:, SKIP_FIRST : len(rows[index])]
    return residuals
