import pytest

from jaxfill.errors import JaxfillError
from jaxfill.experiments import audit, runs
from jaxfill.experiments.plan import make_plan
from jaxfill.experiments.protocol import as_protocol
from tests.experiments.reference import write_sets


def run(seed, records):
    return runs.Run({"format_version": runs.FORMAT_VERSION, "settings": {"seed": seed}}, records)


def test_records_come_back_as_they_were_written(tmp_path):
    written = run(0, [{"text": "é\n\u2028\r"}, {"text": None}])
    runs.write_run(tmp_path, written, overwrite=False)
    assert runs.read_run(tmp_path) == written


def test_a_failed_write_never_pairs_a_summary_with_other_records(tmp_path, monkeypatch):
    runs.write_run(tmp_path, run(0, [{"rank": 0}]), overwrite=False)
    with pytest.raises(ValueError, match="Out of range"):
        runs.write_run(tmp_path, run(1, [{"rank": float("nan")}]), overwrite=True)
    assert runs.read_run(tmp_path) == run(0, [{"rank": 0}])

    monkeypatch.setattr("jaxfill.files.write_json", lambda *_: None)  # As if killed before the summary.
    runs.write_run(tmp_path, run(1, [{"rank": 1}]), overwrite=True)
    with pytest.raises(JaxfillError, match="holds no finished run"):
        runs.read_run(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not valid JSON"), ("[]", "not the summary"), ('{"format_version":9,"settings":{}}', "version 9")],
)
def test_an_unknown_summary_is_replaced_only_on_request(tmp_path, text, message):
    (tmp_path / "summary.json").write_text(text)
    with pytest.raises(JaxfillError, match=f"{message}.*--overwrite"):
        runs.write_run(tmp_path, run(0, []), overwrite=False)
    runs.write_run(tmp_path, run(0, []), overwrite=True)
    assert runs.read_run(tmp_path) == run(0, [])


def test_the_sets_digest_follows_the_items_and_not_the_folder(tmp_path):
    def settings(folder, word):
        sets = write_sets(tmp_path / folder, mine=[{"prompt": "a", "intermediates": [word]}])
        return make_plan(audit.EXPERIMENT, sets=sets).settings

    assert settings("one", "b") == settings("two", "b") != settings("two", "c")


def test_a_bad_seed_or_protocol_is_refused():
    with pytest.raises(JaxfillError, match="seed must be a whole number"):
        make_plan(audit.EXPERIMENT, seed=-1)
    with pytest.raises(JaxfillError, match="Choose from controlled, published"):
        as_protocol("loose")
