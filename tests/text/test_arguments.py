from pathlib import Path

import pytest
from absl import flags

from jaxfill.errors import JaxfillError
from jaxfill.text.arguments import read_prompt, with_flag_files


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_clean_file_gives_what_absl_gives():
    Path("a").write_text("# A note\n--model=m\n\n--flagfile=b\n// Another\n--stream\n--track\nFrance\n")
    Path("b").write_text("--prompt= $(a) = 'b' #1\nruns/m\n")
    arguments = ["--seed=1", "--flagfile", "a", "--flagfile=", "-flagfile=b", "--", "--flagfile=c"]
    assert with_flag_files(arguments) == flags.FlagValues().read_flags_from_files(arguments)


def test_a_file_from_windows_or_typed_loosely_gives_the_same_flags():
    Path("a").write_bytes(
        "\ufeff# A note\r\n  # More\r\n --model m \r\n \r\n--out = été\r\n--stream".encode()
    )
    assert with_flag_files(["--flagfile=a"]) == ["--model=m", "--out=été", "--stream"]


@pytest.mark.parametrize("value", ['"a b"', "“a b”", "runs  # mine", "runs \\"])
def test_what_a_shell_would_have_removed_is_kept_and_pointed_out(value, caplog):
    Path("a").write_text(f"--seed=1\n--out={value}\n", encoding="utf-8")
    assert with_flag_files(["--flagfile=a"])[1] == f"--out={value}"
    assert "a, line 2: no shell reads this file" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("--model=m".encode("utf-16"), "a, line 1: not UTF-8"),
        ("--seed=1\n–model=m".encode(), "a, line 2: expected a flag"),
        (b"--flagfile=a", "Does it include itself"),
        (b"--flagfile=b", "Cannot read b"),
        (b"\n" * (2**20 + 1), "over the limit"),
    ],
    ids=range(5),
)
def test_a_bad_flag_file_is_refused_with_its_cause(content, message):
    Path("a").write_bytes(content)
    with pytest.raises(JaxfillError, match=message):
        with_flag_files(["--flagfile=a"])


def test_a_prompt_loses_only_its_mark_and_last_line_break():
    Path("a").write_bytes("\ufeff One,\r\n“two” \r\n\r\n".encode())
    assert read_prompt("a") == " One,\n“two” \n"
    for text, message in (("\n", "a is empty"), ("a" * 1_000_001, "over the limit of 1,000,000")):
        Path("a").write_text(text)
        with pytest.raises(JaxfillError, match=message):
            read_prompt("a")
