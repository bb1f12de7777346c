import json
import re
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

import jaxfill
from jaxfill import Lens
from jaxfill.cli.main import COMMANDS
from jaxfill.experiments import catalogue
from jaxfill.lens.intervention import compare
from jaxfill.text.corpus import load_corpus

PROMPT = "The river froze early that year"
SHORT = ["--max_tokens=24", "--skip_first=4"]


@pytest.fixture
def model(tiny_folder):
    return ["--model", tiny_folder("llama")]


@pytest.fixture
def lens(tiny_lens, tmp_path):
    tiny_lens("llama").save(tmp_path / "given.safetensors")
    return ["--lens", tmp_path / "given.safetensors"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        source = path.read_text(encoding="utf-8")
        self.data = list(
            map(json.loads, re.findall('<script type="application/json">(.*?)</script>', source))
        )
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_help_needs_no_jax():
    commands = [[name] for name in COMMANDS] + [["run", name] for name in catalogue.names()]
    script = f"""
import sys
from jaxfill.cli.main import main
for command in [[], *{commands}]:
    try:
        main([*command, "--help"])
    except SystemExit as stop:
        assert stop.code == 0 and "jax" not in sys.modules, command
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("usage: jaxfill") == len(commands) + 1


def test_a_fit_split_in_two_merges_and_exports_to_the_whole(cli, model, tiny_lens, tmp_path):
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in load_corpus(limit=4)))
    for offset in (0, 2):
        status, printed, _ = cli(
            "fit",
            *model,
            *SHORT,
            "--corpus",
            corpus,
            "--prompts=2",
            f"--offset={offset}",
            "--out",
            tmp_path / f"{offset}",
        )
        assert status == 0
        assert "quick" in printed
        assert "split-half error" in printed
    assert cli("merge", tmp_path / "0", tmp_path / "2", "--out", tmp_path / "merged")[0] == 0
    assert cli("export", "--lens", tmp_path / "merged", "--out", tmp_path / "lens.pt")[0] == 0
    np.testing.assert_allclose(
        Lens.load(tmp_path / "lens.pt").jacobians[0], tiny_lens("llama").jacobians[0], rtol=1e-3, atol=1e-5
    )
    assert "exists already" in cli("merge", tmp_path / "0", tmp_path / "2", "--out", tmp_path / "0")[2]


def test_read_prints_what_its_python_twin_returns(cli, model, lens, tiny_model, tiny_lens):
    arguments = [
        "read",
        *model,
        *lens,
        "--prompt",
        PROMPT,
        "--track=the",
        "--layers=0,2-3",
        "--positions=-2--1",
    ]
    expected = jaxfill.read(
        tiny_model("llama"), PROMPT, tiny_lens("llama"), track="the", layers=[0, 2, 3], positions=[-2, -1]
    )
    assert json.loads(cli(*arguments, "--json")[1]) == expected.to_json()
    printed, seen = cli(*arguments)[1], expected.tracked(2)[0]
    assert re.search(rf"{seen.token} #{seen.rank} [scCm]{seen.mouth_rank}", printed)


def test_generate_prints_three_continuations(cli, model, lens, tiny_model, tiny_lens):
    arguments = ["generate", *model, *lens, "--prompt", PROMPT, "--steer=the:0.5", "--max_tokens=6"]
    expected = compare(
        tiny_model("llama"), PROMPT, tiny_lens("llama"), steer="the", strength=0.5, max_tokens=6
    )
    printed = json.loads(cli(*arguments, "--json")[1])
    assert [printed[arm] for arm in ("clean", "edited", "control")] == [
        expected.clean,
        expected.edited,
        expected.control,
    ]
    assert re.search("clean +edited +matched control", cli(*arguments)[1])


def test_text_stays_text_in_the_terminal_and_the_page(cli, model, lens, tmp_path):
    nasty = '</script><img src=x onerror="alert(1)">[bold red]\x1b[2J中\n'
    arguments = ["--prompt", nasty, "--track", nasty, "--html", tmp_path / "page.html"]
    status, printed, _ = cli("read", *model, *lens, *arguments)
    page = Page(tmp_path / "page.html")
    assert status == 0
    assert "\x1b" not in printed + page.text
    assert "[bold red]" in printed
    assert not page.tags & {"img", "link", "iframe"}
    assert not page.attributes & {"src", "href", "onerror"}
    (data,) = page.data
    assert [view["lens"] for view in data["views"]] == [Lens.load(lens[1]).label, "logit lens"]
    for shown in ("</script>", r"\x1b", r"\n", r"\xe4"):  # The last is a part of 中.
        assert shown in "".join(data["tokens"])


def test_the_demo_writes_a_lens_a_run_and_a_report_that_can_be_rebuilt(cli, model, tmp_path):
    status, printed, _ = cli("demo", *model, "--out", tmp_path)
    assert status == 0
    summary = json.loads((tmp_path / "audit" / "summary.json").read_text())
    page = Page(tmp_path / "report.html")
    for text in (printed, page.text):
        for expected in (
            Lens.load(tmp_path / "quick-lens.safetensors").label,
            *summary["families"],
            "France",
            "Capture of",
            "Typo of",
        ):
            assert expected in text
    assert cli("report", tmp_path, "--html", tmp_path / "again.html")[0] == 0
    assert Page(tmp_path / "again.html").text == page.text

    summary = json.loads((tmp_path / "typo" / "summary.json").read_text())
    summary["settings"]["seed"] = 7
    (tmp_path / "typo" / "summary.json").write_text(json.dumps(summary))
    assert "--overwrite" in cli("demo", *model, "--out", tmp_path)[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fitt"], "no command 'fitt'"),
        (["run", "nothing"], "no experiment"),
        (["read", "--prompt=a"], "--model"),
        (["read", "MODEL", "--prompt="], "is empty"),
        (["read", "MODEL", "--prompt", "two", "words"], "Quote text"),
        (["read", "MODEL", "--prompt=a", "--layers=x"], "such as 3,8-12"),
        (["read", "MODEL", "--prompt=a", "--layers=9"], "9 is out of range"),
        (["read", "MODEL", "--prompt=a", "--lens=absent.safetensors"], "no lens file"),
        (["read", "MODEL", "--prompt=a", "--mesh=rows=2"], "Cannot read the mesh"),
        (["read", "--model=./absent", "--prompt=a"], "no folder"),
        (["generate", "MODEL", "--prompt=a", "--swap=France"], "France:Japan"),
        (["generate", "MODEL", "--prompt=a", "--swap=the:the"], "different tokens"),
        (["generate", "MODEL", "--prompt=a", "--steer=sea"], "ocean:0.1"),
        (["generate", "MODEL", "--prompt=a", "--steer=a:1", "--ablate=b"], "At most one"),
        (["generate", "MODEL", "--prompt=a", "--layers=1"], "needs an edit"),
        (["fit", "MODEL", "--out=lens", "--corpus=absent.csv"], "absent.csv"),
        (["report", "absent"], "no finished run"),
        (["merge", "--out=lens"], "Expected LENS"),
    ],
)
def test_a_mistake_gives_one_message_and_a_failing_status(
    cli, tiny_folder, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    status, printed, complaint = cli(
        *(f"--model={tiny_folder('llama')}" if each == "MODEL" else each for each in arguments)
    )
    assert status in (1, 2)
    assert message in complaint
    assert (printed, complaint.count("\n")) == ("", 1)


def test_flags_and_a_prompt_come_from_files_as_windows_saves_them(cli, tiny_folder, tmp_path):
    (tmp_path / "prompt.txt").write_bytes("\ufeffone two\r\n".encode())
    (tmp_path / "my.flags").write_bytes(f"\ufeff--model={tiny_folder('llama')}\r\n--json\r\n".encode())
    command = ["read", "--flagfile", tmp_path / "my.flags"]
    from_file = cli(*command, "--prompt_file", tmp_path / "prompt.txt")
    assert from_file[:2] == (0, cli(*command, "--prompt=one two")[1])
    (tmp_path / "my.flags").write_text("--json", encoding="utf-16")
    status, _, error = cli(*command)
    assert status == 2 and "UTF-8" in error
