"""A Hugging Face folder's tensors as memory maps. safetensors cannot slice FP8, so it only checks them."""

import struct
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import parse_local_safetensors_file_metadata
from safetensors import SafetensorError, safe_open

from jaxfill.errors import JaxfillError
from jaxfill.hub import weight_files

_DTYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F64": np.float64,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


def map_tensors(folder: Path) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    names = weight_files(folder)
    check_choice_of_files(folder, names)
    for name in names:
        mapped = _map_file(folder / name)
        if twice := tensors.keys() & mapped.keys():
            raise JaxfillError(f"{min(twice)} is stored twice in {folder}, the second time in {name}.")
        tensors |= mapped
    return tensors


def check_choice_of_files(folder: Path, names: list[str]) -> None:
    single = folder / "model.safetensors"
    if single.name not in names and single.exists():
        raise JaxfillError(
            f"{folder} has both {single.name} and an index of other files, which may hold another model. "
            "Remove one of the two."
        )
    if (
        names == [single.name]
        and not single.exists()
        and (pickled := min(folder.glob("*.bin"), default=None))
    ):
        raise JaxfillError(
            f"{folder} has {pickled.name} but no {single.name}. jaxfill reads no other format: "
            "load the model in transformers, call `save_pretrained`, and give that folder."
        )


def _map_file(path: Path) -> dict[str, np.ndarray]:
    try:
        with safe_open(path, "numpy"):  # Checks the header against the file's size.
            described = parse_local_safetensors_file_metadata(path).tensors
    except FileNotFoundError as error:
        raise JaxfillError(f"{path} is missing. Download or copy it again.") from error
    except (SafetensorError, OSError) as error:
        raise JaxfillError(
            f"{path} is damaged or incomplete ({error}). Download or copy it again."
        ) from error
    data = np.memmap(path, np.uint8, "r")
    start = 8 + struct.unpack_from("<Q", data)[0]  # type: ignore[arg-type]
    tensors = {}
    for name, info in described.items():
        if info.dtype not in _DTYPES:
            raise JaxfillError(f"{name} in {path} is stored as {info.dtype}, which is not supported.")
        tensors[name] = np.ndarray(info.shape, _DTYPES[info.dtype], data, start + info.data_offsets[0])
    return tensors
