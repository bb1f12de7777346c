"""What cells mean, what is too ambiguous to read, and the limits."""

import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from jaxfill.errors import JaxfillError
from jaxfill.text import tables
from jaxfill.text.tables import Row, read_table


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, required=("prompt", "answer"), optional=("target",), **options):
        if isinstance(content, dict):
            pyarrow.parquet.write_table(pyarrow.table(content), tmp_path / name, **options)
        else:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / name, required, optional, most=100_000)

    return write_and_read


def cell(value, untyped=False):
    return Row("here", {"x": value}, untyped)


@pytest.mark.parametrize(
    ("value", "word"),
    [
        (8, "8"),
        (8.0, "8"),
        (0, "0"),
        (-2.5, "-2.5"),
        ("8.0", "8.0"),
        (" cafe\u0301\u00a0", "café"),
        ("NA", "NA"),
    ],
)
def test_a_word_may_be_stored_as_a_number(value, word):
    assert cell(value).word("x") == word


@pytest.mark.parametrize(
    "written",
    [
        "a|7",
        "a; 7",
        "a, 7,",
        '["a", 7]',
        "['a' '7']",
        "('a', 7)",
        'c("a", "7")',
        "[“a”, ‘7’]",
        '"a", "7"',
        ["a", 7.0],
    ],
)
def test_a_list_is_read_however_it_was_written(written):
    assert cell(written).words("x") == ("a", "7")


def test_only_the_strongest_separator_splits_a_list():
    assert cell("Washington, D.C.|Paris").words("x") == ("Washington, D.C.", "Paris")
    assert cell("1,000").answers("x") == ("1,000",)
    assert cell('"Hamlet"').answers("x") == ('"Hamlet"',)


@pytest.mark.parametrize(
    ("value", "use", "message"),
    [
        ("#NAME?", Row.prompt, "a spreadsheet's error"),
        ("????", Row.prompt, "'CSV UTF-8'"),
        ("NA", Row.word, "a missing value"),
        ("1.2E+11", Row.answers, "has shortened"),
        ("['Paris']", Row.word, "should be one word"),
        ("2,5", Row.words, 'Write 2|5 or ["2,5"]'),
        ("[a, b]", Row.words, "is not a list"),
        ("[" * 5000, Row.words, "is not a list"),
        (0.10000000149011612, Row.word, "Store it as text"),
        (float("inf"), Row.word, "Store it as text"),
        (float("nan"), Row.word, "is empty"),
        ("cut \ud83d", Row.text, "not valid Unicode at character 5"),
        ("a" * 1001, Row.word, "over the limit of 1,000 characters"),
        ("a" * 1_000_001, Row.prompt, "over the limit of 1,000,000 characters"),
    ],
    ids=range(14),
)
def test_a_doubtful_cell_is_refused_with_its_cause(value, use, message):
    with pytest.raises(JaxfillError, match=f"^here: 'x' .*{re.escape(message)}"):
        use(cell(value, untyped=True), "x")


def test_8_point_0_is_8_only_in_a_column_of_floats(read, caplog):
    rows = read("a.csv", "prompt,answer,target\na,5.0,8.0\nb,Vista,\nc,XP,2.5\n")
    assert [row.word("target", required=False) for row in rows] == ["8", "", "2.5"]
    assert rows[0].word("answer") == "5.0"
    assert "'target' holds only numbers, so 8.0 is read as 8" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"), [("a\u00a0b", "a no-break space"), ("cafe\u0301", "an accent apart")]
)
def test_a_prompt_that_only_looks_plain_is_kept_and_pointed_out(text, cause, read, caplog):
    assert read("a.csv", f"prompt,answer\ncafé,雨\n{text},b\n")[1].prompt("prompt") == text
    assert f"line 3: 'prompt' holds {cause}" in caplog.text


def test_a_misspelt_optional_column_is_pointed_out_once(read, caplog):
    read("a.jsonl", '{"prompt": "a", "answer": "b", "Targets": "c", "notes": ""}\n' * 2)
    assert len(caplog.records) == 1 and "'Targets' is ignored. Should it be 'target'?" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Questions,Results\nprompt,answer\na,b\n"),
        ("a.csv", "\ufeffprompt,answer\n\ufeffPrompt,Answer\na,b\n"),
        ("a.csv", "prompt,answer,,\na,b,,a note\n"),
        ("a.json", '{"prompt": "a", "answer": "b", "tags": ["c"]}'),
    ],
)
def test_what_surrounds_the_rows_is_left_out(name, content, read):
    assert [row.fields for row in read(name, content)] == [{"prompt": "a", "answer": "b"}]


def test_one_column_needs_no_quotes_and_a_title_is_not_its_header(read):
    wanted = [("text", "prompts")]
    for content in ("text\nRain, then sun\n", 'Prompts,\n,\nid,text\n1,"Rain, then sun"\n'):
        assert [row.text("text") for row in read("a.csv", content, wanted)] == ["Rain, then sun"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,answer,target\nRain, then,sun,\nb,c,\n", "line 2: 4 cells, but the header has 3"),
        ("a.csv", "prompt,answer,\nRain, then,sun,\n", "line 2: 4 cells, but the header has 3"),
        ("a.csv", "prompt,answer\n“Rain, then”,sun\n", 'line 2: 3 cells.*straight "quotes"'),
        (
            "a.csv",
            "My sheet\n\nquestion;answer\na;b\n",
            r"line 3: there is no column 'prompt' among \['question'",
        ),
        ("a.csv", "prompt,answer\na,b\ncafé,c\n".encode("cp1252"), "line 3: not UTF-8"),
        ("a.json", "[\n{“prompt”: 1}]", "line 2, column 2: .*at '“prompt.*straight quotes"),
        (
            "a.json",
            '[{"prompt": "a", "answer": "b", "answer": "c"}]',
            "the key 'answer' is in one object twice",
        ),
        ("a.json", '{"prompt": ["a", "b"], "answer": ["c"]}', "'answer' does not have one value for each"),
        ("a.jsonl", '[{"prompt": "a"}]', "line 1: .*belongs in a .json file"),
        (
            "a.jsonl",
            '{"notes": ' + "[" * 64 + "]" * 64 + "}",
            "line 1: the JSON is nested over the limit of 64",
        ),
        ("a.jsonl.gz", "x", "Unpack it first"),
        ("a.json", "", "has no items"),
    ],
    ids=range(12),
)
def test_an_ambiguous_file_is_refused_with_its_cause(name, content, message, read):
    with pytest.raises(JaxfillError, match=f"{name}.*{message}"):
        read(name, content)


def test_json_may_nest_up_to_the_limit(read):
    notes = json.loads("[" * 63 + "]" * 63)
    assert (
        read("a.jsonl", json.dumps({"prompt": "[[", "answer": "b", "notes": notes}))[0].text("prompt") == "[["
    )


@pytest.mark.parametrize(
    "column",
    [
        lambda: pyarrow.nulls(200_000, pyarrow.string()),
        lambda: pyarrow.array(["a" * 5 * 2**20]),
        lambda: pyarrow.DictionaryArray.from_arrays([0] * 50_000, [" " * 2**12]),
    ],
    ids=["nulls", "one huge text", "one text in every row"],
)
def test_parquet_that_expands_enormously_is_refused(column, read, tmp_path, monkeypatch):
    monkeypatch.setattr(tables.parquet, "FREE_BYTES", 4 * 2**20)
    with pytest.raises(JaxfillError, match="a.parquet expands over the limit of 100 times"):
        read("a.parquet", {"text": column()}, ["text"], compression="zstd", store_schema=False)
    assert (tmp_path / "a.parquet").stat().st_size < 100_000


def test_a_table_s_text_is_limited_as_a_whole(read, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TABLE_CHARS", 10)
    with pytest.raises(JaxfillError, match="over the limit of 10 characters"):
        read("a.csv", "prompt,answer\n" + "aa,bb\n" * 3)
