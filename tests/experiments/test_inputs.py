"""Every kind of input, saved in the ways that spreadsheets, Windows and pandas save it, through the real loaders."""

import csv
import io
import json
import random
import re

import pyarrow
import pyarrow.parquet
import pytest

from jaxfill import files
from jaxfill.errors import JaxfillError
from jaxfill.experiments import catalogue
from jaxfill.experiments.plan import make_plan
from jaxfill.experiments.sets import load_sets
from tests.experiments.input_kinds import KINDS

LIST_STYLES = [json.dumps, repr, "|".join, lambda words: f"[{' '.join(map(repr, words))}]"]


def as_sheet(rows, rng):
    """Each habit is taken up at random, so that they also meet each other."""
    habit = lambda: rng.random() < 0.4  # noqa: E731
    separator, as_list, as_float = rng.choice(",;\t"), rng.choice(LIST_STYLES), habit()

    def cell(value):
        if isinstance(value, list):
            return as_list(value)
        return float(value) if as_float and isinstance(value, int) else value

    names = rng.sample(list(rows[0]), len(rows[0]))
    spell = rng.choice([str, str.upper, lambda name: f"{name.replace('_', ' ').title()} "])
    grid = [list(map(spell, names)), *([cell(row[name]) for name in names] for row in rows)]
    if habit():
        grid = [[index - 1 if index else "", *row] for index, row in enumerate(grid)]
    if habit():
        grid = [[*row, "", ""] for row in grid]
    blank = [""] * len(grid[0]) if habit() else []
    if habit():
        grid = [*grid[:2], blank, *grid[2:], blank]
    if habit():
        grid = [[rng.choice(["Prompts", "Run 3, final"]), *blank[1:]], blank, *grid]
    text, ending = io.StringIO(), rng.choice(["\n", "\r\n"])
    text.write("\ufeff" * habit() + f"sep={separator}{ending}" * habit())
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting).writerows(grid)
    tabbed = [".tsv", ".txt"] if len(grid[0]) > 1 else [".tsv"]  # Or a title could not be told from an item.
    return rng.choice([".csv", ".CSV", *tabbed * (separator == "\t")]), text.getvalue().encode()


def as_json(rows, rng):
    missing, spell = rng.choice([None, float("nan")]), rng.choice([str, str.title])
    number = rng.choice([int, float])
    value = lambda each: missing if each is None else number(each) if isinstance(each, int) else each  # noqa: E731
    rows = [{spell(name): value(each) for name, each in row.items()} for row in rows]
    names = list(rows[0])
    lines = "\r\n\r\n".join(map(json.dumps, [*rows, dict.fromkeys(names)]))
    layouts = [
        rows,
        {"schema": {}, "notes": ["a"], "data": rows},
        {name: [row[name] for row in rows] for name in names},
        {name: {index: row[name] for index, row in enumerate(rows)} for name in names},
        dict(enumerate(rows)),
        {"columns": names, "index": list(range(len(rows))), "data": [list(row.values()) for row in rows]},
    ]
    choices = [(".JSON", json.dumps(each, indent=1, ensure_ascii=False)) for each in layouts]
    suffix, text = rng.choice([*choices, (".jsonl", lines), (".json", lines)])
    return suffix, text.encode(rng.choice(["utf-8", "utf-8-sig"]))


def as_parquet(rows, rng):
    def column(name):
        array = pyarrow.array([*(row[name] for row in rows), None])
        if array.type == pyarrow.int64():
            return array.cast(rng.choice([pyarrow.int32(), pyarrow.float64()]))
        return array.dictionary_encode() if array.type == pyarrow.string() and rng.random() < 0.5 else array

    columns = {name.upper(): column(name) for name in rows[0]} | {"__index_level_0__": range(len(rows) + 1)}
    pyarrow.parquet.write_table(pyarrow.table(columns), data := io.BytesIO(), row_group_size=2)
    return ".parquet", data.getvalue()


def loaded(kind, folder, suffix=".json", data=None):
    path = files.path(str(folder)) / f"{kind.file}{suffix}"
    files.write_bytes(path, json.dumps(kind.rows).encode() if data is None else data)
    return kind.load(path)


@pytest.mark.parametrize("name", KINDS)
def test_every_way_of_saving_gives_the_clean_result(name, tmp_path):
    kind, rng = KINDS[name], random.Random(name)
    clean = loaded(kind, tmp_path / "clean")
    for number, save in enumerate([as_sheet] * 24 + [as_json] * 12 + [as_parquet] * 2):
        suffix, data = save(kind.rows, rng)
        if suffix == ".txt" and name == "audit":  # Such a file would be taken for notes.
            suffix = ".tsv"
        assert loaded(kind, tmp_path / str(number), suffix, data) == clean, data


def test_the_clean_results_are_what_the_rows_say(tmp_path):
    found = {name: loaded(KINDS[name], tmp_path / name) for name in ("audit", "two_hop", "capture")}
    assert found["audit"]["sums"][:2] == [
        ("first", "(6 + 2) * 5 = ", ("8", "multiplication"), ("number", "operation"), "40"),
        ("second", "Two, then\nthree; then\n", ("été", "New York"), ("season", "city"), None),
    ]
    assert [(item["prompt"][-2:], item["answer"]) for item in found["two_hop"]] == [(": ", "8"), (",\n", "2")]
    assert [fact.answers for fact in found["capture"]["places"]][:2] == [
        ("Bogotá", "Bogota"),
        ("Washington, D.C.",),
    ]


@pytest.mark.parametrize("name", ["carriers", "cone-words"])
@pytest.mark.parametrize("header", ["", "{}\r\n"])
def test_a_list_may_be_plain_text(name, header, tmp_path):
    kind = KINDS[name]
    lines = [text for row in kind.rows for text in row.values()]
    text = "\ufeff" + header.format(*kind.rows[0]).title() + " \r\n\r\n".join(lines)
    assert loaded(kind, tmp_path, ".txt", text.encode()) == lines


@pytest.mark.parametrize("name", [name for name in KINDS if name not in ("corpus", "cone-of-hops")])
def test_a_fault_in_any_field_names_the_file_row_and_field(name, tmp_path):
    kind = KINDS[name]
    for field in kind.rows[0]:
        rows = [kind.rows[0], kind.rows[1] | {field: True}, *kind.rows[2:]]
        with pytest.raises(JaxfillError, match=f"{kind.file}.jsonl, line 2: '{field}' should be text"):
            loaded(kind, tmp_path, ".jsonl", "\n".join(map(json.dumps, rows)).encode())


@pytest.mark.parametrize("name", [name for name in KINDS if name != "audit"])
def test_a_workbook_or_utf_16_says_how_to_save_it(name, tmp_path):
    kind = KINDS[name]
    with pytest.raises(JaxfillError, match=f"{kind.file}.xlsx is a workbook.*'CSV UTF-8'"):
        loaded(kind, tmp_path / "a", ".xlsx", b"PK")
    with pytest.raises(JaxfillError, match=f"{kind.file}.txt, line 1: not UTF-8.*'CSV UTF-8'"):
        loaded(kind, tmp_path / "b", ".txt", "\t".join(kind.rows[0]).encode("utf-16"))


def test_one_working_folder_serves_every_experiment(tmp_path, caplog):
    for kind in (kind for name, kind in KINDS.items() if name != "corpus"):
        files.write_json(tmp_path / f"{kind.file}.json", kind.rows)
    for (
        clutter
    ) in "~$sums.csv .~lock.sums.csv# ._sums.json sums.xlsx capture.xlsx capture.txt README.txt".split():  # noqa: SIM905
        (tmp_path / clutter).write_bytes(b"\x05\xff")
    for name in catalogue.names():
        make_plan(catalogue.find(name), sets=tmp_path)
    assert list(load_sets(tmp_path).families) == ["typo", "poetry", "sums"]
    assert not caplog.text
    (tmp_path / "animals.xlsx").touch()
    load_sets(tmp_path)
    assert "animals.xlsx is left out" in caplog.text


def test_one_file_may_have_any_name_but_another_experiment_s(tmp_path):
    capture = catalogue.find("capture")
    for name in ("my facts (2).json", "probe-swap.json"):
        files.write_json(tmp_path / name, KINDS["capture"].rows)
    assert len(make_plan(capture, sets=tmp_path / "my facts (2).json").data.domains["places"]) == 3
    with pytest.raises(JaxfillError, match="has no file 'capture'"):
        make_plan(capture, sets=tmp_path / "probe-swap.json")
    with pytest.raises(JaxfillError, match=re.escape("among ['my facts (2).json', 'probe-swap.json']")):
        make_plan(capture, sets=tmp_path)


def test_a_label_in_another_case_stays_in_its_group_and_a_lone_fact_is_named(tmp_path, caplog):
    kind = KINDS["fact_swap"]
    rows = [kind.rows[0], kind.rows[1] | {"category": "Animals"}, kind.rows[2] | {"function": "leg"}]
    assert list(map(len, loaded(kind, tmp_path, data=json.dumps(rows).encode()))) == [2, 1]
    assert "'animals/leg/hen', have no other to swap with" in caplog.text


def test_nested_facts_and_slots_are_limited(tmp_path):
    category = {"name": "c", "args": list(range(400)), "funcs": [{}] * 400}
    with pytest.raises(JaxfillError, match="over the limit of 100,000 items"):
        loaded(KINDS["fact_swap"], tmp_path / "a", data=json.dumps([category]).encode())
    items = [{"prompt": "a", "intermediates": "b", "slots": f"s{index}"} for index in range(257)]
    with pytest.raises(JaxfillError, match="'slots' is over the limit of 256"):
        loaded(KINDS["audit"], tmp_path / "b", data=json.dumps(items).encode())


@pytest.mark.parametrize(
    ("name", "save"),
    [("corpus", as_parquet), ("audit", as_json), ("capture", as_sheet), ("fact_swap", as_json)],
)
def test_a_bucket_gives_what_a_disk_gives(name, save, bucket, tmp_path):
    kind = KINDS[name]
    assert loaded(kind, f"{bucket}/sets", *save(kind.rows, random.Random(0))) == loaded(kind, tmp_path)
