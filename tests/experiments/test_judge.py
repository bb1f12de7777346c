"""The real SDK, against the loopback mock."""

import json
import os
import threading

import pytest

import jaxfill
from jaxfill.errors import JaxfillError
from jaxfill.experiments import judge, runs
from jaxfill.experiments.experiment import Question
from tests import claude_mock
from tests.claude_mock import answer, error, message
from tests.experiments import toy


@pytest.fixture
def model(tiny_model, monkeypatch):
    toy.register(monkeypatch)
    return tiny_model("llama")


def ask(*texts, name="claude-mock"):
    found = judge.Judge(name).answers(Question("Well?", text) for text in texts)
    return [found[Question("Well?", text)] for text in texts]


def test_a_failure_of_any_kind_is_ungraded_and_is_asked_again_later(claude, monkeypatch, caplog):
    monkeypatch.setattr(judge, "RETRIES", 0)
    failures = {
        "limited": error(429),
        "down": error(500),
        "dropped": (None, None),
        "refuses": message('{"answer": "no"}', "refusal"),
        "truncates": message('{"answer": "n', "max_tokens"),
        "rambles": message("No."),
        "hedges": message('{"answer": "maybe"}'),
        "silent": message(None),
        "half a body": (200, b'{"content": ['),
        "another body": (200, []),
    }
    claude.reply = lambda question, text: failures.get(text) or answer(text == "是")
    assert ask("是", "no", *failures) == [True, False] + [None] * len(failures)
    assert "10 of 12 questions are ungraded" in caplog.text and claude_mock.KEY not in caplog.text

    claude.reset()
    claude.reply = lambda question, text: answer(True)
    assert ask("是", "no", *failures) == [True, False] + [True] * len(failures)
    assert len(claude.requests) == len(failures)
    assert ask("no", name="another") == [True]


def test_a_rate_limit_is_waited_out(claude):
    replies = iter([error(429), error(429), answer(True)])
    claude.reply = lambda question, text: next(replies)
    assert ask("text") == [True] and len(claude.requests) == 3


def test_requests_are_few_at_once_and_stop_when_the_service_is_down(claude):
    claude.reply = lambda question, text: answer(True)
    assert ask(*map(str, range(40))) == [True] * 40
    assert 1 < claude.most <= judge.CONCURRENCY

    claude.reset()
    assert ask(*map(str, range(300))) == [True] * 40 + [None] * 260
    assert len(claude.requests) < judge.FAILURES_IN_A_ROW + judge.CONCURRENCY


def test_a_damaged_cache_entry_is_asked_again(claude, tmp_path):
    claude.reply = lambda question, text: answer(True)
    ask("text")
    (entry,) = (tmp_path / "cache/jaxfill/judge").iterdir()
    entry.write_text("tr")
    assert ask("text") == [True] and len(claude.requests) == 2


def test_the_judge_is_blind_is_asked_only_on_request_and_changes_no_verdict(cli, claude, model, tmp_path):
    command = ["run", "toy", "--model", model.name, "--out", tmp_path]
    assert cli(*command)[0] == cli("regrade", tmp_path)[0] == 0
    assert not claude.requests
    before = runs.read_summary(tmp_path / "toy")

    # It takes fourteen for four, and refuses one of the 18 fours.
    claude.reply = lambda question, text: (
        message(None, "refusal") if "item 1)" in text else answer("four" in text)
    )
    status, out, printed = cli(*command, "--judge", "claude-mock")
    run = runs.read_run(tmp_path / "toy")
    assert status == 0 and "The judge, claude-mock" in out
    assert run.summary == before | {"judge": run.summary["judge"]}
    (edit,) = (row for row in run.summary["judge"]["agreement"] if row["arm"] == "edit")
    assert (edit["graded"], edit["ungraded"], edit["string_yes"], edit["judge_yes"]) == (23, 1, 17, 23)
    assert edit["agreement"]["value"] == 17 / 23
    assert run.records[2]["judged"] == {"says": None}

    sent = [json.loads(request.pop("messages")[0]["content"]) for request in claude.requests]
    assert sorted(each["text"] for each in sent) == sorted({row["text"] for row in run.records})
    assert {(*each, each["question"]) for each in sent} == {("question", "text", "Is the answer 4?")}
    assert all(request == claude.requests[0] for request in claude.requests)
    assert claude.requests[0]["output_config"]["format"]["type"] == "json_schema"
    written = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(claude_mock.KEY in text for text in [*written, out, printed])

    claude.reset()
    (regraded,) = jaxfill.regrade(tmp_path, grading="published").values()
    assert regraded.summary["judge"]["agreement"][0]["agreement"]["value"] == 1 and not claude.requests
    claude.reply = lambda question, text: answer(True)
    assert cli("regrade", tmp_path, "--judge", "claude-mock")[0] == 0 and len(claude.requests) == 1
    assert runs.read_run(tmp_path / "toy").records[2]["judged"] == {"says": True}


def test_a_wrong_key_is_reported_and_loses_no_measurement(cli, claude, model, tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "wrong")
    status, _, printed = cli("run", "toy", "--model", model.name, "--out", tmp_path, "--judge", "claude-mock")
    assert status == 1 and "HTTP 401" in printed and claude_mock.KEY not in printed
    assert len(runs.read_run(tmp_path / "toy").records) == 48
    assert len(claude.requests) <= judge.CONCURRENCY


def test_a_missing_key_is_reported_before_any_work(claude, model, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    with pytest.raises(JaxfillError, match="Set ANTHROPIC_API_KEY"):
        jaxfill.run("toy", None, judge="claude-mock")


def test_the_suite_reaches_only_its_mock_whatever_the_environment_holds(claude, tmp_path, monkeypatch):
    with claude_mock.Claude() as other:
        threading.Thread(target=other.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("ANTHROPIC_BASE_URL", "http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{other.server_port}")
        for name in (
            "ANTHROPIC_API_KEY",
            "ANTHROPIC_AUTH_TOKEN",
            "ANTHROPIC_PROFILE",
            "no_proxy",
            "NO_PROXY",
        ):
            monkeypatch.setenv(name, "mine")
        claude_mock.isolate(monkeypatch, claude, tmp_path)
        claude.reply = lambda question, text: answer(True)
        try:
            assert ask("text") == [True] and not other.requests
        finally:
            other.shutdown()
    assert "ANTHROPIC_AUTH_TOKEN" not in os.environ
