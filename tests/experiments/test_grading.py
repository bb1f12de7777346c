import gzip
import json

import pytest

from jaxfill.experiments.grading import has_word, mentions, starts_with
from jaxfill.experiments.protocol import CONTROLLED, PUBLISHED


@pytest.mark.parametrize(
    ("text", "answer", "published", "controlled"),
    [
        (' "Paris", of course', "paris", True, True),
        (" Not Paris", "Paris", False, False),
        (" fourteen", "four", True, False),
        (" nothing", "no", True, False),
        (" twenty-one", "twenty", True, False),
        (" Paris--the capital", "Paris", True, True),
        (" the Pacific Ocean", "Pacific", False, True),
        (" the **Pacific**", "Pacific", False, True),
        (" l’océan", "océan", False, True),
        (" The Hague", "The Hague", True, True),
        ("\n\nNew\nYork", "New York", False, True),
        (" STRASSE", "Straße", False, True),
        (" cafe\u0301.", "café", False, True),
        (" 3.14", "3", True, False),
        (" 3. Next", "3", True, True),
        (" 1,000", "1", True, False),
        (" -5", "5", True, False),
        (" $5", "$", True, True),
        ("“巴黎”是首都", "巴黎", False, True),
        ("Paris是首都", "Paris", True, True),
        ("四十个", "四", True, False),
        ("四个", "四", True, True),
        ("", "Paris", False, False),
        ("Paris", "", True, False),
    ],
)
def test_what_a_continuation_opens_with(text, answer, published, controlled):
    assert [starts_with(text, answer, protocol) for protocol in (PUBLISHED, CONTROLLED)] == [
        published,
        controlled,
    ]


@pytest.mark.parametrize(
    ("text", "name", "controlled"),
    [
        ("What of NIGER's capital?", "Niger", True),
        ("What of Nigeria?", "Niger", False),
        ("in Arkansas", "Kansas", False),
        ("about 2.5", "5", False),
        ("法国的首都是巴黎。", "巴黎", True),
        ("有十四个", "四", False),
        ("in C++, then", "C++", True),
    ],
)
def test_a_mention_is_a_substring_only_as_published(text, name, controlled):
    assert mentions(text, name, PUBLISHED) and mentions(text, name, CONTROLLED) == controlled


def test_the_published_rules_give_the_stored_grades(reference_data):
    language, typo, capture = (
        json.loads(gzip.decompress((reference_data / f"published/{name}_qwen17b.json.gz").read_bytes()))[
            "records"
        ]
        for name in ("e6_covert_register", "e6t_typo_register", "e7_perspectival")
    )
    for record in language:
        for arm in record["arms"].values():
            assert starts_with(arm["text"], record["en"], PUBLISHED) == arm["hit_en"]
    for record in typo:
        for arm in record["correction"].values():
            assert starts_with(arm["text"], record["intended"], PUBLISHED) == arm["fixed"]
            assert has_word(arm["text"], record["corrupted"]) == arm["echo"]
    for record in capture:
        for arm in record["arms"].values():
            assert mentions(arm["restate"], record["b"], PUBLISHED) == arm["restate_b"]
