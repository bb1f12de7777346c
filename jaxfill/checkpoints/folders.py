"""A model's folder, wherever it is, and the small files in it."""

import tempfile
from pathlib import Path

from jaxfill import files, hub
from jaxfill.errors import JaxfillError
from jaxfill.text.tokenizer import TOKENIZER_FILES, Tokenizer


def model_folder(name: files.PathLike, *, weights: bool = True) -> Path:
    """Of a hub id, which is downloaded, or of a local path or a bucket's URL, which are read in place."""
    if not files.is_remote(name):
        return hub.model_folder(name, weights=weights)
    if not (folder := files.path(name)).is_dir():
        raise JaxfillError(f"There is no folder {name}. Give the one that holds the model's config.json.")
    return folder


def is_folder(name: files.PathLike) -> bool:
    """As opposed to a hub id."""
    return files.is_remote(name) or files.path(name).is_dir()


def small_files(folder: Path) -> dict[str, bytes]:
    """The config and the tokenizer."""
    paths = sorted(path for path in folder.iterdir() if path.name in ("config.json", *TOKENIZER_FILES))
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def load_tokenizer(folder: Path) -> Tokenizer:
    if not files.is_remote(folder):
        return Tokenizer.load(folder)
    with tempfile.TemporaryDirectory(prefix="jaxfill-") as copy:
        for name, content in small_files(folder).items():
            Path(copy, name).write_bytes(content)
        try:
            return Tokenizer.load(copy)
        except JaxfillError as error:
            raise JaxfillError(str(error).replace(copy, str(folder))) from error
