"""The `.pt` lens files that other tools publish: finding, reading and writing them without torch.

A `.pt` file is a zip archive of one pickle and the raw bytes of each tensor. The pickle is read through
ptloader's allow-list, which can build only containers and arrays, and zip's CRCs cover every byte read.
"""

import dataclasses
import difflib
import operator
import pickle
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import ml_dtypes
import numpy as np

from jaxfill import files, hub
from jaxfill.errors import JaxfillError, StorageError
from jaxfill.files import PathLike
from jaxfill.text.display import visible

MAX_PICKLE_BYTES = 16 * 2**20  # The pickle holds no tensor data, and is a few kilobytes in real lenses.

_FLOAT_DTYPES = tuple(map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)))
_STORAGE_NAMES = {np.dtype("<f2"): "HalfStorage", np.dtype("<f4"): "FloatStorage"}
_LAYOUT_KEYS = {"J", "jacobian_sum", "n_done", "next_idx", "source_layers", "d_model", "d_source"}
PUBLISHED_SUFFIX = "_jacobian_lens.pt"
_MAX_CANDIDATES = 10


@dataclasses.dataclass(frozen=True)
class TorchLens:
    """What a `.pt` lens holds. A field is None where the file does not record it.

    Attributes:
        jacobians: For each source layer, in order, a float32 `[embed_out, embed_in]` matrix.
        metadata: The file's other plain values, with its `metadata` and `provenance` merged in.
    """

    jacobians: dict[int, np.ndarray]
    n_prompts: int | None
    target_layer: int | None
    skip_first: int | None
    metadata: dict[str, Any]


def read_torch_lens(path: PathLike) -> TorchLens:
    """Reads a finished lens, or a fit checkpoint as the mean over the prompts that it has done."""
    path = files.path(path)
    with files.local_copy(path) as local:
        stored = _unpickle(local, path)
    if not isinstance(stored, dict) or not {"J", "jacobian_sum"} & stored.keys():
        raise JaxfillError(f"{path} is not a Jacobian lens: it has neither 'J' nor 'jacobian_sum'.")
    notes = _notes(stored)
    if (site := notes.get("capture_point") or "block_output") != "block_output":
        raise JaxfillError(f"{path} was fitted on {site!r}, but jaxfill reads the outputs of blocks.")

    if "J" in stored:
        # Some writers store 0 for a count that they do not know.
        n_prompts = _integer(notes, "n_prompts", path) or None
        jacobians = _matrices(stored["J"], 1, path)
    else:
        n_prompts = _integer(stored, "n_done", path)
        if not n_prompts:
            raise JaxfillError(f"{path} is the checkpoint of a fit that has not finished any prompt.")
        jacobians = _matrices(stored["jacobian_sum"], n_prompts, path)
    _check_declared_shape(stored, jacobians, path)
    target_layer, skip_first = _integer(notes, "target_layer", path), _integer(notes, "skip_first", path)
    metadata = {k: v for k, v in notes.items() if k not in ("n_prompts", "target_layer", "skip_first")}
    return TorchLens(jacobians, n_prompts, target_layer, skip_first, metadata)


def write_torch_lens(
    path: PathLike, jacobians: Mapping[int, np.ndarray], *, n_prompts: int, metadata: dict[str, str | int]
) -> None:
    """Writes the published format, in float16 unless an entry would overflow it, and then in float32."""
    layers = sorted(map(int, jacobians))
    matrices = [np.asarray(jacobians[layer]) for layer in layers]
    if not matrices or any(m.ndim != 2 or m.shape != (len(matrices[0]),) * 2 for m in matrices):
        raise JaxfillError("A lens needs at least one layer, and square matrices of one size.")
    largest = np.max([float(np.abs(matrix).max()) for matrix in matrices])
    if not largest <= np.finfo(np.float32).max:
        raise JaxfillError(f"Not writing {path}: the lens has entries that are not finite.")
    dtype = np.dtype("<f2" if largest <= np.finfo(np.float16).max else "<f4")

    width = len(matrices[0])
    fields = {
        "n_prompts": int(n_prompts),
        "source_layers": layers,
        "d_model": width,
        # A subclass or a NumPy scalar would pickle as a class, which safe readers refuse.
        "metadata": {
            str(k): str(v) if isinstance(v, str) else operator.index(v) for k, v in metadata.items()
        },
    }
    try:
        with files.replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:

            def store(name: str, data: bytes) -> None:
                archive.writestr(zipfile.ZipInfo(f"lens/{name}"), data)  # Undated, so files are repeatable.

            store("data.pkl", _lens_pickle(fields, layers, width, dtype))
            store("byteorder", b"little")
            for layer, matrix in zip(layers, matrices, strict=True):
                store(f"data/{layer}", matrix.astype(dtype).tobytes())
            store("version", b"3\n")
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from error


def find_published_lens(spec: str, model_name: str) -> Path:
    """Downloads the lens `owner/repo/path/to/file`, or the one that `owner/repo` has for the model.

    The latter is the file named `<model>_jacobian_lens.pt`, where `<model>` is the last part of the hub id
    or folder `model_name`, in any letter case.
    """
    parts = spec.removesuffix("/").split("/")
    is_local_path = any(part in ("", ".", "..", "~") for part in parts)
    if len(parts) < 2 or is_local_path or parts[1].endswith((".pt", ".safetensors")):
        raise JaxfillError(f"There is no lens {spec!r}. Give a file, owner/repo or owner/repo/path/to/file.")
    repo, filename = "/".join(parts[:2]), "/".join(parts[2:])
    return hub.download(repo, filename or _file_for_model(repo, short_name(model_name)))


def short_name(model_name: str) -> str:
    """The last part of a hub id or folder, as published lenses are named."""
    if cached := re.search(r"models--(?:[^/\\]+--)?([^/\\]+)[/\\]snapshots[/\\]", model_name):
        return cached[1]
    folder = Path(model_name).expanduser()
    return (folder.name if folder.name else folder.resolve().name).partition("@")[0]


def _file_for_model(repo: str, model: str) -> str:
    lenses = [name for name in hub.list_files(repo) if name.endswith(".pt")]
    wanted = f"{model}{PUBLISHED_SUFFIX}".casefold()

    def base(name: str) -> str:
        return PurePosixPath(name).name.casefold()

    matches = [name for name in lenses if base(name) == wanted]
    if len(matches) == 1:
        return matches[0]
    if not lenses:
        raise JaxfillError(f"{repo} has no .pt lens. To use another file, give {repo}/path/to/file.")
    nearest = sorted(lenses, key=lambda name: -difflib.SequenceMatcher(None, wanted, base(name)).ratio())
    listing = "".join(f"\n  {repo}/{visible(name)}" for name in matches or nearest[:_MAX_CANDIDATES])
    if matches:
        raise JaxfillError(f"{repo} has several lenses for {model}. Give one of:{listing}")
    raise JaxfillError(
        f"Found no lens for {model} in {repo}. Fit one with `jaxfill fit`, "
        f"or give one of these if it was fitted on this very model:{listing}"
    )


def _unpickle(local: Path, path: Path) -> Any:
    import ptloader

    try:
        file = local.open("rb")
    except OSError as error:
        raise JaxfillError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                # torch.save never compresses, so the file's own size bounds what reading it can allocate.
                if member.compress_type != zipfile.ZIP_STORED:
                    raise ValueError("it is a compressed archive; unpack it first")
                if member.filename.endswith(".pkl") and member.file_size > MAX_PICKLE_BYTES:
                    raise ValueError(f"its pickle is over the limit of {MAX_PICKLE_BYTES:,} bytes")
            bfloat16 = {"BFloat16Storage": np.dtype(ml_dtypes.bfloat16)}
            return ptloader.load(file, torchscript_mode="strict", payload="data", storage_registry=bfloat16)
    except zipfile.BadZipFile as error:
        raise JaxfillError(
            f"{path} is damaged, cut short or not a torch file ({visible(str(error))}). Fetch it again."
        ) from error
    except Exception as error:  # A malformed pickle can raise anything.
        raise JaxfillError(
            f"{path} is not a lens file that is safe to read: {visible(str(error))}."
        ) from error


def _notes(stored: dict[Any, Any]) -> dict[str, Any]:
    """Gathers what the file says about itself. Each writer has its own place for this."""
    nested = [stored[key] for key in ("provenance", "metadata") if isinstance(stored.get(key), dict)]
    top = {
        key: value for key, value in stored.items() if key not in {*_LAYOUT_KEYS, "provenance", "metadata"}
    }
    entries = (entry for source in (*nested, top) for entry in source.items())
    return {
        key: value
        for key, value in entries
        if isinstance(key, str) and value is not None and _is_plain(value)
    }


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)


def _integer(source: Mapping[str, Any], key: str, path: Path) -> int | None:
    value = source.get(key)
    # A negative target counts from the last layer, as in Python.
    if value is not None and (type(value) is not int or (value < 0 and key != "target_layer")):
        raise JaxfillError(f"{path}: {key!r} should be a whole number that is not negative.")
    return value


def _matrices(stored: Any, count: int, path: Path) -> dict[int, np.ndarray]:
    """Returns the stored matrices in float32, divided by `count`."""
    if not isinstance(stored, dict) or not stored or not all(type(k) is int and k >= 0 for k in stored):
        raise JaxfillError(f"{path} is not a Jacobian lens: it does not map layer numbers to matrices.")
    matrices = {}
    for layer in sorted(stored):
        matrix = stored.pop(layer)  # Frees each layer's stored bytes as its float32 copy is made.
        if not isinstance(matrix, np.ndarray) or matrix.ndim != 2 or matrix.dtype not in _FLOAT_DTYPES:
            raise JaxfillError(f"{path}: layer {layer} is not a matrix of floating-point numbers.")
        # The shape is the pickle's claim, which NumPy does not always hold against the bytes behind it.
        if not 0 < matrix.nbytes <= getattr(matrix.base, "nbytes", 0):
            raise JaxfillError(f"{path}: the data of layer {layer} does not fill its shape.")
        matrices[layer] = np.divide(matrix, count, dtype=np.float32, order="C")
        if not np.isfinite(matrices[layer]).all():
            raise JaxfillError(
                f"{path}: layer {layer} has entries that are not finite. "
                "Its fit diverged or overflowed float16 on saving, so it must be fitted or saved again."
            )
    return matrices


def _check_declared_shape(stored: dict[str, Any], jacobians: dict[int, np.ndarray], path: Path) -> None:
    declared = stored.get("source_layers")
    if isinstance(declared, list | tuple) and {n for n in declared if type(n) is int} != jacobians.keys():
        raise JaxfillError(f"{path}: 'source_layers' disagrees with the layers stored, {list(jacobians)}.")
    rows = _integer(stored, "d_model", path) or len(next(iter(jacobians.values())))
    shape = (rows, _integer(stored, "d_source", path) or rows)
    for layer, matrix in jacobians.items():
        if matrix.shape != shape:
            raise JaxfillError(f"{path}: layer {layer} has the shape {matrix.shape}, not {shape}.")


def _lens_pickle(fields: dict[str, Any], layers: Sequence[int], width: int, dtype: np.dtype) -> bytes:
    """Spells out the pickle's opcodes, because `pickle` can only name classes that it can import."""

    def plain(value: Any) -> bytes:
        return pickle.dumps(value, protocol=2)[2:-1]  # Without the protocol header and the stop.

    def named(module: str, name: str) -> bytes:
        return pickle.GLOBAL + f"{module}\n{name}\n".encode()

    def as_tuple(*items: bytes) -> bytes:
        return pickle.MARK + b"".join(items) + pickle.TUPLE

    def tensor(layer: int) -> bytes:
        kind = named("torch", _STORAGE_NAMES[dtype])
        storage = as_tuple(plain("storage"), kind, plain(str(layer)), plain("cpu"), plain(width * width))
        offset, shape, strides, requires_grad = map(plain, (0, (width, width), (width, 1), False))
        hooks = named("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
        arguments = as_tuple(storage + pickle.BINPERSID, offset, shape, strides, requires_grad, hooks)
        return named("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE

    tensors = pickle.EMPTY_DICT + b"".join(plain(layer) + tensor(layer) + pickle.SETITEM for layer in layers)
    return pickle.PROTO + b"\x02" + plain(fields) + plain("J") + tensors + pickle.SETITEM + pickle.STOP
