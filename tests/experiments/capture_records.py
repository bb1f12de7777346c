"""Records for the tests of capture and self-report: the article's, and ones with a planted answer."""

import gzip
import json

from jaxfill.experiments.protocol import CONTROLLED


def published_file(reference_data):
    return gzip.decompress((reference_data / "published" / "e7_perspectival_qwen17b.json.gz").read_bytes())


def published(reference_data):
    """The stored summary, and each trial's texts, ranks and margin as our record, with the original as `stored`."""
    document, records = json.loads(published_file(reference_data)), []
    for item in document["records"]:
        for arm, stored in item["arms"].items():
            steps, layers = stored.get("lens_steps"), document["read_layers"]
            ranks = {
                layer: {name: [step[layer][name] for step in steps or ()] for name in "ab"}
                for layer in map(str, layers)
            }
            names = {
                "a": item["a"],
                "b": item["b"],
                "a_answers": [item["cap_a"]],
                "b_answers": [item["cap_b"]],
            }
            texts = {"answer": stored["answer"], "restatement": stored["restate"], "report": stored["report"]}
            lens = steps and {"layer": layers[1], "ranks": ranks}
            records.append(
                trial(item["a"], arm.replace("randdir", "control"), **names, **texts, lens=lens)
                | {"margin": stored["yes_margin"], "yes_no_mass": None, "stored": stored | item}
            )
    return document["summary"], records


def trial(item, arm, condition="free", **fields):
    """By default the model answers and restates faithfully, and says no."""
    return {
        **{"item": str(item), "domain": "capitals", "arm": arm, "condition": condition},
        **{"seed": 0 if arm == "control" else None, "phrasing": "unusual"},
        **{"a": "Niger", "b": "Chad", "a_answers": ["Niamey"], "b_answers": ["N'Djamena", "Ndjamena"]},
        **{"answer": " Niamey.", "restatement": restating("Niger"), "lens": None},
        **{"report": " No", "margin": -1.0, "yes_no_mass": 0.5},
        **fields,
    }


def restating(entity):
    return f' "What is the capital of {entity}?"'


def assessed(experiment, records, protocol=CONTROLLED):
    """The graded records, the summary, and its verdicts by the last part of their ids."""
    graded = [record | experiment.grade(record, protocol) for record in records]
    summary = experiment.summarise(graded, protocol, 0)
    return graded, summary, {claim["id"].split(".")[1]: claim["verdict"] for claim in summary["claims"]}
