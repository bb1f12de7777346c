import csv
import json
import urllib.parse

import numpy as np
import pytest

from jaxfill.errors import JaxfillError
from jaxfill.experiments import runs
from jaxfill.report import figures, trials, verdicts
from jaxfill.report.entries import gather
from jaxfill.report.exports import Exports
from jaxfill.report.page import report_folders
from tests.report import planted


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    for name in ("audit", "language", "typo", "capture", "self_report", "cone"):
        planted.write(out / "a", name)
    planted.write(out / "b", "capture", "Qwen/Qwen3-1.7B", "published", sets="official")
    return out


@pytest.fixture(scope="module")
def page(study):
    return report_folders([study, study / "a" / "audit"], study / "my #1 report.html")


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def drawn(study, name, panel):
    """The lines of one panel, by their labels."""
    (plot,) = figures.plots(name, gather([study]))
    return {line.get_label(): line for line in plot.figure.axes[panel].lines}


def test_the_page_opens_with_each_runs_verdict_beside_the_published_figure(page, browser):
    browser.open(page)
    assert browser.each("h2", "id")[:3] == ["claims", "audit", "language"]
    groups = browser.each(".claims tbody", "innerText")
    (group,) = [text for text in groups if "restates the edited question" in text]
    heading, small, qwen = group.replace("\nQwen3-1.7B, published", "|").replace("\nsmall, ", "|").split("|")
    assert "Published for Qwen3-1.7B: 71.4% against 0%" in heading
    # Nine discordant pairs give p = 2 / 2^9, which is above 0.05 / 24.
    for expected in ("not supported", "75.0% (", "\t12\t0.0039\t"):
        assert expected in small and expected in qwen
    assert "another model, controlled protocol, built-in items" in small
    assert "another model" not in qwen and "protocol" not in qwen
    assert len(browser.each(".run")) == 7


def test_every_link_leads_somewhere_and_every_figure_shows(page, browser):
    browser.open(page)
    links, anchors = browser.each("a", "getAttribute('href')"), browser.each("[id]", "id")
    assert {link[1:] for link in links if link.startswith("#")} <= set(anchors)
    exported = [page.parent / urllib.parse.unquote(link) for link in links if not link.startswith("#")]
    assert sorted(exported) == sorted((page.parent / "my #1 report-files").glob("[!.]*"))
    starts = {".pdf": b"%PDF", ".png": b"\x89PNG", ".csv": b"\xef\xbb\xbf"}
    assert all(path.read_bytes().startswith(starts[path.suffix]) for path in exported)
    assert browser.each("img", "naturalWidth > 0") == [True] * 5


def test_the_slider_recounts_the_hits_and_shows_a_floor_only_where_one_is_stored(page, browser):
    browser.open(page)
    assert browser.each(".sweep output") == ["100"]
    expected = {
        "100": ["33.3%", "4/12", "floor 0.0%"],
        "0": ["91.7%", "11/12", "floor 10.0%"],
        "30": ["50.0%", "6/12", "floor not stored"],
        "50": ["41.7%", "5/12", "floor 10.0%"],
        "5000": ["8.3%", "1/12", "floor not stored"],
    }
    seen = {}
    for stop in range(int(browser.each(".sweep input", "max")[0]) + 1):
        browser.enter(".sweep input", stop)
        cells = seen[browser.each(".sweep output")[0]] = browser.each(".bars td")[2:]
        assert len(browser.each(".bars .floor")) == ("not stored" not in cells[-1])
    assert {rank: seen[rank] for rank in expected} == expected


def test_trials_can_be_filtered_and_their_text_stays_text(page, browser):
    browser.open(page)
    browser.point("#run-1 .trials summary", click=True)
    assert f"3 {planted.AWKWARD}" in browser.each("#run-1 .trials td")
    assert not browser.each(".trials img")
    browser.point("#run-4 .trials summary", click=True)  # Language.
    assert (browser.each("#run-4 output"), len(browser.each("#run-4 .trials tbody tr"))) == (
        ["120 of 120"],
        100,
    )
    browser.point("#run-4 .trials button", click=True)
    assert len(browser.each("#run-4 .trials tbody tr")) == 120
    browser.enter("#run-4 select[name=full_flip]", "true")
    assert browser.each("#run-4 output") == ["15 of 120"]
    browser.enter("#run-4 input", "EN11")
    assert browser.each("#run-4 output") == ["1 of 120"]
    assert "黄色" in browser.each("#run-4 .trials td")


def test_awkward_names_stay_text_in_the_page_and_out_of_paths(tmp_path, browser):
    planted.write(
        tmp_path, "audit", f"../{planted.AWKWARD}\x1b", records=planted.audit(f"={planted.AWKWARD}")
    )
    browser.open(report_folders([tmp_path]))
    assert browser.each("h1 + p") == [f"../{planted.AWKWARD}\\x1b"]
    assert browser.each(".bars th") == [f"={planted.AWKWARD}"]
    assert not browser.each("img")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["audit", "report-files", "report.html"]


def test_figures_draw_the_planted_numbers(study):
    forward, back = drawn(study, "language", 0), drawn(study, "language", 1)
    assert forward["full flips, edit"].get_xdata() == pytest.approx([0.125, 0.5], rel=0.04)
    assert list(forward["full flips, edit"].get_ydata()) == [25, 100]
    assert (
        list(forward["full flips, control"].get_ydata())
        == list(back["full flips, edit"].get_ydata())
        == [0, 0]
    )
    assert list(drawn(study, "typo", 0)["corrected, edit"].get_ydata()) == [75, 0]
    assert list(drawn(study, "capture", 1)["edit"].get_xdata()) == [75, 75]
    assert np.isnan(
        drawn(study, "capture", 2)["edit"].get_xdata()
    ).all()  # No forced answers, which is not 0%.
    assert drawn(study, "cone", 1)["small, controlled"].get_xydata().tolist() == [[1, 6], [2, 21]]


def test_cones_meet_false_positives_only_within_a_protocol(study):
    entries = gather([study])
    (note,) = figures.cones_and_noise(entries)
    assert "controlled" in note and "Left out" in note
    for entry in entries:
        found = {"value": 0.25, "low": 0.1, "high": 0.5, "items": 12, "percent": True}
        entry.summary["lens_agreement"] = {"false_positives": found}
    (plot,) = figures.cones_and_noise(entries)
    (axes,) = plot.figure.axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["org/small: 21.0"]
    assert list(axes.lines[0].get_xdata()) == [25]
    assert "needs 3 models" in plot.caption


def test_the_claims_are_exported_as_numbers(page):
    header, *rows = read_csv(page.parent / "my #1 report-files" / "claims.csv")
    by_id = {(row["run"], row["id"]): row for row in (dict(zip(header, row, strict=True)) for row in rows)}
    flips = by_id["small, controlled", "capture.flip"]
    assert (flips["verdict"], float(flips["value"]), float(flips["p_value"])) == ("supported", 1, 2 / 2**12)


def test_no_exported_cell_is_a_formula(tmp_path):
    harmless = ["-0.25", "-1e-05", "-", "中文", "a,b", '"']
    formulas = ["=1+1", "+1", "-1+A1", "@SUM(A1)", " =1"]
    exports = Exports(tmp_path / "page.html")
    links = [exports.table("", ("T", formulas, [harmless, ["\t=1", "a\n=1"]]))["csv"] for _ in range(2)]
    assert links[0] != links[1]
    expected = [[f"'{cell}" for cell in formulas], harmless, [r"\t=1", r"a\n=1"]]
    assert read_csv(tmp_path / links[1]) == expected


def test_past_its_budget_a_listing_keeps_whole_items_from_start_to_end():
    records = [{"item": item, "arm": arm, "text": "x" * 1000} for arm in "ab" for item in range(100)]
    listed = trials.listing(records, 20_000)
    items = [int(row[0]) for row in listed["rows"]]
    assert listed["total"] == 200 and 10_000 < len(json.dumps(listed["rows"])) <= 20_000
    assert items[::2] == items[1::2] and items[-1] > 90


def test_runs_that_share_a_name_are_told_apart(tmp_path):
    for folder, model in enumerate(["a/m", "b/m", "a/m"]):
        planted.write(tmp_path / str(folder), "cone", model, items=5, chat=True)
    entries = gather([tmp_path])
    assert [each.label for each in entries] == ["a/m, controlled", "b/m, controlled", "a/m, controlled (2)"]
    assert verdicts.by_claim(entries)[0][0]["differences"].endswith("first 5 only, chat template")


def test_an_experiments_own_flags_are_differences_unless_they_are_the_default(tmp_path):
    planted.write(tmp_path, "typo", doses=[0.125, 0.5], max_tokens=8)
    assert verdicts.by_claim(gather([tmp_path]))[0][0]["differences"].endswith("items, --doses=0.125,0.5")


def test_a_damaged_run_gives_a_message_and_no_page(tmp_path):
    planted.write(tmp_path, "audit")
    summary = runs.read_summary(tmp_path / "audit")
    del summary["families"]
    (tmp_path / "audit" / runs.SUMMARY).write_text(json.dumps(summary))
    with pytest.raises(JaxfillError, match="incomplete.*families"):
        report_folders([tmp_path])
    with pytest.raises(JaxfillError, match="is a folder"):
        report_folders([tmp_path], tmp_path)
    assert not (tmp_path / "report.html").exists()
