import functools
import hashlib
import http.server
import json
import shutil
import threading

import pyarrow.parquet
import pytest

from jaxfill.errors import JaxfillError
from jaxfill.experiments import sets
from jaxfill.experiments.sets import load_sets
from tests.experiments.reference import write_sets

ITEMS = [
    {"name": "a", "prompt": "Two, then\nthree:", "target": "0", "intermediates": ["7", "New York"]},
    {"name": "b", "prompt": 'Il dit "', "target": None, "intermediates": ["été"]},
]
FILES = {
    "My Set.jsonl": '{"name":"a","prompt":"Two, then\\nthree:","target":0,"intermediates":[7,"New York"]}\n'
    '\n{"name":"b","Prompt":"Il dit \\"","intermediate":"été"}',
    "my_set.csv": "\ufeffMy items\r\nName;Prompt;Target;Intermediates\r\n"
    'a;"Two, then\r\nthree:";0;7, New York'
    '\r\n;;;\r\nb;"Il dit """;;été\r\n',
    "my-set.CSV": ",name,prompt,target,intermediates\n0,a,\"Two, then\nthree:\",0,\"['7', 'New York']\"\n"
    '1,b,"Il dit """,,"[""\\u00e9t\\u00e9""]"\n',
    "my-set.tsv": "name\tprompt\ttarget\tintermediates\n"
    'a\t"Two, then\nthree:"\t0\t7|New York\nb\tIl dit "\t\tété',
    "lens-eval-my-set.parquet": None,
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_items(name, tmp_path):
    if FILES[name]:
        (tmp_path / name).write_bytes(FILES[name].encode())
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ITEMS), tmp_path / name)
    (tmp_path / "README.md").write_text("Not a set.")
    expected = [
        ("a", "Two, then\nthree:", ("7", "New York"), ("word", "word"), "0"),
        ("b", 'Il dit "', ("été",), ("word",), None),
    ]
    assert load_sets(tmp_path).contents() == load_sets(tmp_path / name).contents() == {"my-set": expected}


def test_the_usual_families_come_first_whatever_the_order_asked(tmp_path):
    write_sets(tmp_path, animals=ITEMS, poetry=ITEMS, typo=ITEMS)
    assert list(load_sets(tmp_path).families) == ["typo", "poetry", "animals"]
    chosen = load_sets("builtin", "Order_Ops, multilingual").families
    assert [items[0].slots[-1] for items in chosen.values()] == ["answer", "operation"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": " "}, "'prompt' is empty"),
        ({"prompt": 3}, "'prompt' should be text"),
        ({"intermediates": []}, "'intermediates' is empty"),
        ({"intermediates": [["a"]]}, "'intermediates' should be text"),
        ({"intermediates": "['a', b"}, "'intermediates' is not a list"),
        ({"intermediates": ["a"] * 17}, "'intermediates' is over the limit"),
        ({"target": True}, "'target' should be text"),
        ({"slots": ["a", "b"]}, "'slots' has 2 names for 1"),
    ],
)
def test_a_bad_item_is_refused_by_file_row_and_field(change, message, tmp_path):
    with pytest.raises(JaxfillError, match=f"lens-eval-mine.json, item 2: {message}"):
        load_sets(write_sets(tmp_path, mine=[ITEMS[0], ITEMS[1] | change]))


def test_a_bad_folder_is_refused(tmp_path, monkeypatch):
    with pytest.raises(JaxfillError, match="has no set files"):
        load_sets(tmp_path)
    with pytest.raises(JaxfillError, match="has no items"):
        load_sets(write_sets(tmp_path, typo=[]))
    monkeypatch.setattr("jaxfill.experiments.sources.MAX_ITEMS", 1)
    with pytest.raises(JaxfillError, match="over the limit of 1 items"):
        load_sets(write_sets(tmp_path, typo=ITEMS))
    (tmp_path / "Typo.json").write_text(json.dumps(ITEMS))
    with pytest.raises(JaxfillError, match="are both the family 'typo'"):
        load_sets(tmp_path)


def test_the_pinned_hashes_are_those_of_the_official_files(reference_data):
    files = (reference_data / "official/evaluations").iterdir()
    found = {f.stem.removeprefix("lens-eval-"): hashlib.sha256(f.read_bytes()).hexdigest() for f in files}
    assert found == sets.OFFICIAL_SHA256


def test_official_sets_are_downloaded_checked_and_kept(reference_data, tmp_path, monkeypatch):
    served = shutil.copytree(
        reference_data / "official/evaluations", tmp_path / "served", copy_function=shutil.copyfile
    )
    served.chmod(0o755)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setattr(sets, "OFFICIAL_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            original, expected = (served / "lens-eval-typo.json").read_bytes(), load_sets(served).contents()
            write_sets(served, typo=ITEMS)
            with pytest.raises(JaxfillError, match="typo.json is not the expected file"):
                load_sets("official")
            (served / "lens-eval-typo.json").write_bytes(original)
            assert load_sets("official").contents() == expected
            shutil.rmtree(served)
            assert [len(items) for items in load_sets("official").families.values()] == [
                107,
                96,
                93,
                55,
                102,
                98,
            ]
        finally:
            server.shutdown()
