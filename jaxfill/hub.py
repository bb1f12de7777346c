"""Everything that jaxfill downloads. What is already in the cache is used without asking the network."""

import contextlib
import glob
import hashlib
import logging
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxfill.errors import JaxfillError
from jaxfill.files import PathLike, read_json, replacing, write_text
from jaxfill.hub_failures import HubUnreachableError, explained, no_room
from jaxfill.text.tokenizer import TOKENIZER_FILES

logger = logging.getLogger(__name__)

MAX_PINNED_BYTES = 256 * 2**20
_TIMEOUT_SECONDS = 30
_ABANDONED_SECONDS = 3600  # A download that has not grown for this long has been killed.

_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_SMALL_FILES = (_CONFIG, _WEIGHTS_INDEX, *TOKENIZER_FILES)


def model_folder(name: PathLike, *, weights: bool = True) -> Path:
    """Returns the folder of a model, downloading it if `name` is a hub id or `id@revision`.

    Only the config, the tokenizer and, with `weights`, the safetensors are fetched. A cached model stays
    at the revision that was downloaded; `hf download ID config.json` moves it to the newest.
    """
    path = Path(name).expanduser()
    if str(name) and path.is_dir():
        return path
    if path.is_file():
        raise JaxfillError(f"{name} is a file. Give the model's folder, the one that holds config.json.")
    repo, _, revision = str(name).partition("@")
    if not isinstance(name, str) or not _is_repo_id(repo):
        raise JaxfillError(
            f"There is no folder {str(name)!r}. Give a model's folder or a hub id such as Qwen/Qwen3-1.7B."
        )

    cached = _cached_snapshot(repo, revision or None, weights)
    # Another tool may have cached only some of the optional files, so the first use asks the hub.
    if cached and (listed := _listed_files(cached)):
        if all((cached / file).is_file() for file in listed):
            return cached
        cached = None  # Without its tokenizer's settings, say, a model would load and be read wrongly.
    try:
        return _download_snapshot(str(name), weights, is_new=cached is None)
    except JaxfillError as error:
        if cached is None:
            raise
        logger.info("Using the cached copy of %s. %s", name, error)
        return cached


def list_files(repo: str, repo_type: str = "model") -> list[str]:
    """Returns the paths in a hub repository. Offline, it returns those that are cached, if any are."""
    try:
        with explained(repo):
            return sorted(file.rfilename for file in _repo_info(repo, repo_type, None).siblings or [])
    except HubUnreachableError:
        cached = _cached_files(repo, repo_type)
        if not cached:
            raise
        return cached


def download(repo: str, filename: str, repo_type: str = "model") -> Path:
    """Returns the cached copy of one file of a hub repository, downloading it first if need be."""
    import huggingface_hub

    if _is_repo_id(repo):
        cached = huggingface_hub.try_to_load_from_cache(repo, filename, repo_type=repo_type)
        if isinstance(cached, str):
            return Path(cached)
    with explained(f"{repo}/{filename}"):
        return Path(huggingface_hub.hf_hub_download(repo, filename, repo_type=repo_type))


def download_pinned(url: str, sha256: str) -> Path:
    """Returns a cached copy of `url` whose SHA-256 has just been checked. A damaged copy is replaced."""
    import huggingface_hub

    sha256 = sha256.lower()
    with explained(url):
        path = _assets("pinned", sha256) / Path(url.partition("?")[0]).name
        if path.is_file() and _sha256(path) == sha256:
            return path
        # The hub's client honours proxies and HF_HUB_OFFLINE, and sends no token unless it is told to.
        request = huggingface_hub.get_session().stream(
            "GET", url, follow_redirects=True, timeout=_TIMEOUT_SECONDS
        )
        with request as response, replacing(path) as scratch:
            if response.status_code != 200:
                raise JaxfillError(
                    f"Cannot download {url}: the server answered {response.status_code}. "
                    "Try again later, or save the file on another machine and give its folder."
                )
            _write_bounded(response.iter_bytes(), scratch, url)
            if (found := _sha256(scratch)) != sha256:
                raise JaxfillError(
                    f"{url} is not the expected file: its SHA-256 is {found}, not {sha256}. "
                    "Check for a proxy or sign-in page that answers in its place."
                )
    return path


def _is_repo_id(repo: str) -> bool:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repo)
    except HFValidationError:
        return False
    return True


def _repo_info(repo: str, repo_type: str, revision: str | None, sizes: bool = False) -> Any:
    from huggingface_hub import HfApi

    # Unlike `list_repo_files`, this takes a timeout, so a firewall that drops packets cannot hang it.
    return HfApi().repo_info(
        repo, repo_type=repo_type, revision=revision, timeout=_TIMEOUT_SECONDS, files_metadata=sizes
    )


def _download_snapshot(name: str, weights: bool, is_new: bool) -> Path:
    """Any number of processes may do this at once: the client locks each file, and renames it into place."""
    import huggingface_hub

    repo, _, revision = name.partition("@")
    with explained(name, or_folder=True):
        info = _repo_info(repo, "model", revision or None, sizes=True)
    offered = {file.rfilename: file for file in info.siblings or []}
    if _CONFIG not in offered:
        raise JaxfillError(f"{repo} has no config.json, so it is not a model in Hugging Face's format.")
    if weights and not offered.keys() & {_WEIGHTS, _WEIGHTS_INDEX}:
        raise JaxfillError(
            f"{repo} has no {_WEIGHTS}. jaxfill reads no other format: load the model in transformers, "
            "call `save_pretrained`, and give that folder."
        )

    def fetch(names: list[str], at: str | None, bars: bool) -> Path:
        patterns = [glob.escape(file) for file in names]
        with explained(name, bars=bars):
            folder = Path(huggingface_hub.snapshot_download(repo, revision=at, allow_patterns=patterns))
        if missing := [file for file in names if not (folder / file).is_file()]:
            raise JaxfillError(
                f"The download of {repo} lacks {missing[0]!r}. Try again, or another revision."
            )
        return folder

    small = [file for file in _SMALL_FILES if file in offered]
    if is_new:  # Listed first, so that what an interrupted download leaves is known to be incomplete.
        _list_files(f"models--{repo.replace('/', '--')}", info.sha, small)
    folder = fetch(small, revision or None, bars=False)
    _list_files(folder.parents[1].name, folder.name, small)
    if weights:
        names = weight_files(folder)
        _announce(name, folder, [offered[file] for file in names if file in offered])
        fetch(names, folder.name, bars=True)  # The commit, in case the branch has just moved.
    return folder


def _announce(name: str, snapshot: Path, files: list[Any]) -> None:
    """Says how much is to come, and refuses it now if it would fill the disk hours later."""
    blobs, begun = snapshot.parents[1] / "blobs", 0
    for part in blobs.glob("*.*.incomplete"):  # The client neither resumes nor removes a killed process's.
        with contextlib.suppress(OSError):
            if time.time() - part.stat().st_mtime > _ABANDONED_SECONDS:
                part.unlink()
    # In this order, another process's progress can only make the need seem smaller.
    free = shutil.disk_usage(snapshot).free
    for part in blobs.glob("*.incomplete"):
        with contextlib.suppress(OSError):
            begun += part.stat().st_size
    lacking = (file for file in files if not (snapshot / file.rfilename).is_file())
    needed = sum(file.size or 0 for file in lacking if not (file.lfs and (blobs / file.lfs.sha256).exists()))
    if needed - begun > free:
        raise no_room(name, f"it needs {needed / 1e9:.3g} GB more, and {blobs} has {free / 1e9:.3g} GB free")
    if needed:
        logger.info("Downloading %.3g GB of %s.", needed / 1e9, name)


def weight_files(folder: Path) -> list[str]:
    """The names of a model folder's safetensors files. An index cannot point outside the folder."""
    index = folder / _WEIGHTS_INDEX
    if not index.is_file():
        return [_WEIGHTS]
    try:
        names = sorted(set(read_json(index)["weight_map"].values()))
    except (KeyError, TypeError, AttributeError) as error:
        raise JaxfillError(f"{index} has no valid 'weight_map'.") from error
    for name in names:
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise JaxfillError(f"{index} names {name!r}, which is not a safetensors file beside it.")
    return names


def weight_index(folder: Path) -> dict[str, str]:
    """The file that holds each tensor. It is empty for a model that is one file."""
    return {} if weight_files(folder) == [_WEIGHTS] else read_json(folder / _WEIGHTS_INDEX)["weight_map"]


def weight_file(name: PathLike, folder: Path, filename: str) -> Path:
    """One of the `weight_files` of `folder = model_folder(name, weights=False)`, downloaded if need be."""
    import huggingface_hub

    if Path(name).expanduser().is_dir() or (folder / filename).is_file():
        return folder / filename
    repo = str(name).partition("@")[0]
    with explained(f"{repo}/{filename}"):
        return Path(huggingface_hub.hf_hub_download(repo, filename, revision=folder.name))


def _cached_snapshot(repo: str, revision: str | None, weights: bool) -> Path | None:
    """Returns the cached folder if it has the config and any weights that were asked for."""
    import huggingface_hub

    config = huggingface_hub.try_to_load_from_cache(repo, _CONFIG, revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = weight_files(folder) if weights else []
    return folder if all((folder / name).is_file() for name in needed) else None


def _list_files(repo_folder: str, commit: str, names: list[str]) -> None:
    """Notes which of the small files the hub has at a commit."""
    with contextlib.suppress(OSError):  # Without the note, the next call only asks the hub again.
        write_text(_assets("snapshots", repo_folder) / commit, "\n".join(sorted(names)))


def _listed_files(snapshot: Path) -> list[str]:
    try:
        return (_assets("snapshots", snapshot.parents[1].name) / snapshot.name).read_text().split()
    except OSError:
        return []


def _cached_files(repo: str, repo_type: str) -> list[str]:
    import huggingface_hub

    try:
        # A pattern that matches nothing asks for the folder without requiring it to be complete.
        folder = Path(
            huggingface_hub.snapshot_download(
                repo, repo_type=repo_type, local_files_only=True, ignore_patterns="*"
            )
        )
    except FileNotFoundError:
        return []
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _assets(kind: str, key: str) -> Path:
    import huggingface_hub

    return huggingface_hub.cached_assets_path("jaxfill", namespace=kind, subfolder=key)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_bounded(chunks: Iterator[bytes], path: Path, url: str) -> None:
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
            if file.tell() > MAX_PINNED_BYTES:
                raise JaxfillError(f"{url} is larger than the limit of {MAX_PINNED_BYTES:,} bytes.")
