import json

import pyarrow
import pyarrow.parquet
import pytest

from jaxfill import hub
from jaxfill.errors import JaxfillError
from jaxfill.text import corpus, lines
from jaxfill.text.corpus import load_corpus
from jaxfill.text.tables import json_files, read_rows

PASSAGES = ["Rain, then sun; then rain.", 'She said "café".']
CELLS = ['"Rain, then sun; then rain."', '"She said ""café""."']
RECORDS = [{"id": i, "Text": text} for i, text in enumerate(PASSAGES)]


@pytest.fixture
def file(tmp_path):
    def write(name, content):
        path = tmp_path / name
        if isinstance(content, dict):
            pyarrow.parquet.write_table(pyarrow.table(content), path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.txt", "\n".join(PASSAGES)),
        ("A.TXT", "\ufeff\r\n{}  \r\n\r\n\r\n{}\r\n".format(*PASSAGES)),
        ("a.json", json.dumps(PASSAGES)),
        ("a.json", "\ufeff" + json.dumps(RECORDS)),
        ("a.json", json.dumps({"name": "x", "items": RECORDS})),
        ("a.json", json.dumps({"id": [0, 1], "text": PASSAGES})),
        ("a.jsonl", "\r\n\r\n".join(map(json.dumps, [{"text": None}, *RECORDS, {}]))),
        ("a.csv", "text\n{}\n{}".format(*CELLS)),
        ("a.csv", "\ufeffMy corpus;\r\n\r\nID; TEXT \r\n0; {}\r\n;\r\n1;{};\r\n".format(*CELLS)),
        ("a.csv", "sep=|\nprompt|id\n{}|0\nprompt|id\n{}\n".format(*CELLS)),
        ("a.csv", "content,text\nx,{}\ny,{}\n".format(*CELLS)),
        ("a.tsv", "id\ttext\r0\t{}\r1\t{}\r".format(*PASSAGES)),
        ("a.parquet", {"id": [0, 1, 2], "Content": [PASSAGES[0], None, PASSAGES[1]]}),
    ],
    ids=range(13),
)
def test_every_way_of_saving_gives_the_same_passages(name, content, file):
    assert load_corpus(file(name, content)) == PASSAGES


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", " \n", "holds no text"),
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.txt", "ab".encode("utf-16-le"), "line 1: holds a NUL"),
        ("a.xlsx", "x", "Save its sheet as 'CSV UTF-8'"),
        ("a.json", '["a",\n', "line 2, column 1: invalid JSON"),
        ("a.json", "[" * 100_000, "nested over the limit"),
        ("a.json", "3", "should hold a list"),
        ("a.json", '{"a": [], "b": []}', "one list of rows"),
        ("a.json", '["a", 3]', "item 2: expected an object"),
        ("a.jsonl", '{"text": "a"}\n\n{"txt": "b"}', r"line 3: there is no column 'text' among \['txt'\]"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["b"]}', "line 2: 'text' should be text"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2, column 10: invalid JSON"),
        ("a.csv", "id;words\n1;a\n", r"line 1: there is no column 'text' among \['id', 'words'\]"),
        ("a.csv", "words,kind\na,text\nb,code\n", "there is no column 'text'"),
        ("a.csv", "prompt,body\na,b\n", "more than one column could be 'text'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,rain, then sun\n', "line 4: 3 cells, but the header has 2"),
        ("a.csv", 'text\na\n"b\nc\n', "line 3: bad quoting"),
        ("a.parquet", "PAR1 and no more", "not a valid Parquet file"),
        ("a.parquet", {"text": [5]}, "row 1: 'text' should be text"),
    ],
    ids=range(19),
)
def test_a_fault_is_named_with_its_file_and_place(name, content, message, file):
    with pytest.raises(JaxfillError, match=message) as caught:
        load_corpus(file(name, content))
    assert name in str(caught.value)


def test_a_named_column_is_the_only_one_accepted(file):
    path = file("a.csv", "text,Long Answer\na,b\n")
    assert load_corpus(path, column="long_answer") == ["b"]
    with pytest.raises(JaxfillError, match="no column 'answer'"):
        load_corpus(path, column="answer")


def test_rows_hold_the_required_and_optional_columns(file):
    path = file("facts.csv", "Nation,Capital City,Notes,Size\nPeru,Lima,,9\n")
    (row,) = read_rows(path, [("country", "nation"), "capital_city"], optional=["notes", "language"])
    assert row.fields == {"country": "Peru", "capital_city": "Lima", "notes": ""}
    assert row.place == f"{path}, line 2"


def test_long_and_multi_line_cells_survive(file):
    assert load_corpus(file("a.csv", f'text\r\n{"a" * 200_000}\r\n"b\r\nc"')) == ["a" * 200_000, "b\nc"]


def test_only_wrapped_prose_is_joined_into_paragraphs(file):
    wrapped = ["The ferry left the harbour a little after six and", "turned north."]
    assert load_corpus(file("a.txt", "\n\n".join(["\n".join(wrapped)] * 2))) == [" ".join(wrapped)] * 2
    assert load_corpus(file("b.txt", "\n\n".join(["\n".join(PASSAGES)] * 2))) == PASSAGES * 2


def test_reading_stops_at_the_limit(file):
    assert load_corpus(file("a.jsonl", '"a"\n""\n"b"\nbroken'), limit=2) == ["a", "b"]
    with pytest.raises(JaxfillError, match="from 1 to"):
        load_corpus("builtin", limit=0)


@pytest.mark.parametrize(
    "module, constant, name",
    [
        (corpus, "MAX_PASSAGES", "a.txt"),
        (corpus, "MAX_CORPUS_CHARS", "a.txt"),
        (lines, "MAX_TEXT_CHARS", "a.txt"),
        (json_files, "MAX_JSON_BYTES", "a.json"),
        (json_files, "MAX_JSON_MARKS", "a.json"),
    ],
)
def test_input_past_a_limit_is_refused(module, constant, name, file, monkeypatch):
    monkeypatch.setattr(module, constant, 2)
    with pytest.raises(JaxfillError, match="over the limit"):
        load_corpus(file(name, '["a",\n"b",\n"c"]'))


def test_a_missing_file_is_named():
    with pytest.raises(JaxfillError, match="no file 'wikitxt'"):
        load_corpus("wikitxt")


def test_the_builtin_corpus_loads():
    passages = load_corpus()
    assert len(set(passages)) == len(passages) > 10
    assert load_corpus("builtin", limit=3) == passages[:3]


def test_wikitext_is_joined_and_cut_as_neuronpedia_does(file, monkeypatch):
    paragraphs = [" ".join(f"p{p}w{w}" for w in range(40 * p + 5)) for p in range(9)]
    rows = [row for text in paragraphs for row in ("", " = Heading = \n", f" {text} \n")]
    shards = {
        "wikitext-103-raw-v1/train-00000-of-00002.parquet": file("0.parquet", {"text": rows[:18]}),
        "wikitext-103-raw-v1/train-00001-of-00002.parquet": file("1.parquet", {"text": rows[18:]}),
    }
    fetched = []

    def download(repo, filename, repo_type):
        assert (repo, repo_type) == ("Salesforce/wikitext", "dataset")
        fetched.append(filename)
        return shards[filename]

    monkeypatch.setattr(hub, "download", download)
    joined = " " + " ".join(paragraphs)
    expected = [joined[start : start + 2000].strip() for start in range(0, len(joined), 2000)]
    assert load_corpus("wikitext", limit=1) == expected[:1]
    assert len(fetched) == 1
    assert load_corpus("wikitext") == [chunk for chunk in expected if len(chunk) >= 200]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "Prompts,v2\nid,text\n1,hello\n", ["hello"]),
        ("a.csv", "Document,Q3 corpus\n\nid,text\n1,hello\n", ["hello"]),
        ("a.csv", "Content,\nmade in May,\nid,text\n1,hello\n", ["hello"]),
        ("a.csv", "text\nMind, body, soul\nRain, then sun\n", ["Mind, body, soul", "Rain, then sun"]),
        ("a.csv", "content\nMind, body, soul\nRain, then sun\n", "could be the header"),
        ("a.csv", "id,text,,\n1,one,two,\n", "has no name"),
        ("a.json", '{"prompt": "Write a passage", "items": [{"text": "hello"}]}', ["hello"]),
    ],
)
def test_a_title_or_a_row_is_not_taken_for_the_header(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    if isinstance(expected, list):
        assert load_corpus(tmp_path / name) == expected
    else:
        with pytest.raises(JaxfillError, match=expected):
            load_corpus(tmp_path / name)
