import dataclasses
import html
import re

import pytest

import jaxfill
from jaxfill.errors import JaxfillError
from jaxfill.lens import explorer
from jaxfill.lens.explorer import Explorer

PROMPT = "</script><!--中文"
TRACKED = ["the", "</script>"]
CELL = ".grid tbody tr:nth-child(2) > :nth-child(5)"  # Layer 1, position 3.


@pytest.fixture(scope="module")
def readings(tiny_model, tiny_lens):
    lenses = (tiny_lens("llama"), None)
    return [jaxfill.read(tiny_model("llama"), PROMPT, lens, track=TRACKED) for lens in lenses]


@pytest.fixture
def opened(readings, browser, tmp_path):
    Explorer(*readings).save(tmp_path / "page.html")
    browser.open(tmp_path / "page.html")
    return browser


def everywhere(reading, find):
    return [find(layer, position) for layer in reading.layers for position in reading.positions]


def test_the_grid_shows_and_colours_each_lens(readings, opened):
    grids = []
    for reading in readings:
        opened.enter("select[name=lens]", reading.lens)
        tops = [seen[0] for seen in everywhere(reading, reading.top)]
        grids.append(opened.each(".grid tbody td"))
        assert grids[-1] == [f"{seen.token}{seen.mouth_rank}" for seen in tops]
        assert opened.each(".grid tbody td", "classList[0]") == [
            seen.status.replace(" ", "-") for seen in tops
        ]
        faded = [position < reading.unfitted_before for position in reading.positions] * len(reading.layers)
        assert opened.each(".grid tbody td", "classList.contains('unfitted')") == faded
    assert grids[0] != grids[1]
    opened.enter("select[name=shown]", reading.words[0].id)
    ranks = [str(seen[0].rank) for seen in everywhere(reading, reading.tracked)]
    assert opened.each(".grid tbody td bdi") == ranks


def test_hovering_lists_the_top_tokens_and_one_can_be_pinned(readings, opened):
    reading, tracked = readings[0], {word.id for word in readings[0].words}
    top = reading.top(1, 3)
    opened.point(CELL)
    assert opened.each("aside .top bdi") == [seen.token for seen in top]
    assert opened.each("aside .pinned td:first-child") == [str(seen.rank) for seen in reading.tracked(1, 3)]
    opened.point("h1")
    assert f"position {reading.positions[-1]}:" in opened.each("aside h3")[0]

    place, new = next((place, seen) for place, seen in enumerate(top) if seen.id not in tracked)
    opened.point(CELL, click=True)
    opened.point(f"aside .top tr:nth-child({place + 2}) button", click=True)
    assert opened.each("aside .pinned bdi")[-1] == new.token
    known = sum(new.id in [seen.id for seen in reading.top(layer, 3)] for layer in reading.layers)
    assert len(opened.each("aside circle")) == len(tracked) * len(reading.layers) + known


def test_text_stays_text(readings, browser, tmp_path, monkeypatch):
    """The tiny tokenizer would cut these into harmless bytes, so each is made one token."""
    awkward = ["</script>", '<img src=x onerror="alert(1)">', "<!--<script>", "中文"]
    monkeypatch.setattr(type(readings[0].tokenizer), "show", lambda self, token: awkward[token % 4])
    reading = dataclasses.replace(readings[0], model="</title></script>模型")
    Explorer(reading).save(tmp_path / "page.html")
    browser.open(tmp_path / "page.html")
    assert browser.each(".prompt bdi") == [awkward[token % 4] for token in reading.ids]
    assert set(browser.each(".grid bdi")) == set(awkward)
    assert browser.each("h1") == [f"A reading of {reading.model}"]
    assert not browser.each("img")


def test_a_notebook_gets_the_page_in_a_frame_or_else_text(readings, monkeypatch):
    frame = re.fullmatch(
        r'<iframe sandbox="allow-scripts" [^<>]* srcdoc="([^"<>]*)"></iframe>', readings[0]._repr_html_()
    )
    assert html.unescape(frame[1]) == Explorer(readings[0]).html()
    monkeypatch.setattr(explorer, "MAX_NOTEBOOK_CELLS", 3)
    assert readings[0]._repr_html_() is None


def test_readings_of_different_prompts_are_refused(readings):
    other = dataclasses.replace(readings[1], ids=readings[1].ids[::-1])
    with pytest.raises(JaxfillError, match="same model, prompt"):
        Explorer(readings[0], other).html()
