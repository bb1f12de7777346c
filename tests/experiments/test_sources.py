import gzip
import hashlib

import pytest

from jaxfill.errors import JaxfillError
from jaxfill.experiments import sources
from jaxfill.experiments.sources import Source


@pytest.fixture
def folders(tmp_path, monkeypatch):
    for path, text in {
        "builtin/two_hop.csv": "ours",
        "builtin/extra.csv": "extra",
        "own/Two Hop.CSV": "own",
    }.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(f"Word\n{text}\n")
    monkeypatch.setattr(sources, "BUILTIN_FOLDER", tmp_path / "builtin")
    return tmp_path


def read(sets, name, **options):
    source = Source(sets)
    return source.rows(name, ["word"], **options)[0].text("word"), source.digest


def test_a_file_is_found_by_name_and_its_contents_make_the_digest(folders):
    own = read(folders / "own", "two_hop")
    assert own == read(folders / "own/Two Hop.CSV", "two_hop") and own[0] == "own"
    assert read("builtin", "two_hop") == read("official", "two_hop") == read(folders / "builtin", "two_hop")
    assert read("builtin", "two_hop")[1] != own[1]
    assert read(folders / "own", "extra", or_builtin=True)[0] == "extra"


def test_a_missing_or_doubled_file_is_named(folders):
    with pytest.raises(JaxfillError, match="own has no file 'extra'"):
        read(folders / "own", "extra")
    (folders / "own/two-hop.json").write_text("[]")
    with pytest.raises(JaxfillError, match="are both the file 'two_hop'"):
        read(folders / "own", "two_hop")


def test_official_files_are_asked_for_by_their_true_hashes(reference_data, tmp_path, monkeypatch):
    def download(url, sha256):
        folder, name = url.split("/")[-2:]
        if folder == "results":
            data = gzip.decompress((reference_data / f"published/{name}.gz").read_bytes())
        else:
            data = (reference_data / "official" / folder / name).read_bytes()
        assert hashlib.sha256(data).hexdigest() == sha256
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    monkeypatch.setattr("jaxfill.hub.download_pinned", download)
    source, names = Source("official"), [name for files in sources.PINNED.values() for name in files]
    assert len({(source.official(name), source.digest)[1] for name in names}) == len(names) >= 5
