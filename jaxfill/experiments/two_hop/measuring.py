"""Runs every arm along every kind of direction."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxfill.experiments import swapping
from jaxfill.experiments.experiment import Context, Json
from jaxfill.experiments.swapping import Directions
from jaxfill.experiments.two_hop.design import ARMS, ARMS_OF, LENS, MASS_MEAN, TRAINED, Design

if TYPE_CHECKING:
    from jaxfill.experiments.trials import Batch


def measure(context: Context, design: Design) -> list[Json]:
    prompts = [swapping.prompt_ids(context, item["prompt"], item["answer"]) for item in design.items]
    kinds = _probe_directions(context, design) if design.carriers else {}
    diagnostics: list[dict[str, Json]] = [{} for _ in prompts]
    if LENS in context.options["directions"]:
        words = [*design.entities, design.items[0]["absent_word"]]
        kinds = {LENS: swapping.lens_directions(context, words, context.layers)} | kinds
        diagnostics = _diagnostics(context, design, prompts, words, kinds[LENS])
    planned = []
    for item, ids, sources in zip(design.items, prompts, diagnostics, strict=True):
        record = {"item": item["name"], "prompt": item["prompt"], "answer": item["answer"]}
        planned.append(swapping.baseline(record, ids))
        for kind, directions in kinds.items():
            for arm in ARMS_OF[kind]:
                source, target = item[ARMS[arm].source], item[ARMS[arm].target]
                swap = {"arm": arm, "directions": kind, "source": source, "target": target}
                swap |= {"swap_answer": item["swap_answer"]} | (
                    sources.get(source, {}) if kind == LENS else {}
                )
                planned += swapping.swap_and_controls(context, record | swap, ids, directions)
    return swapping.continued(context, planned)


def _probe_directions(context: Context, design: Design) -> dict[str, Directions]:
    from jaxfill.experiments.two_hop import entity_probes

    asked = context.options["directions"]
    carriers = design.carriers if TRAINED in asked else design.carriers[: entity_probes.MASS_MEAN_CARRIERS]
    residuals, vectors = entity_probes.entity_residuals(context, design.entities, carriers), {}
    context.details["entities"] = len(design.entities)
    if MASS_MEAN in asked:
        vectors[MASS_MEAN] = entity_probes.mass_mean(residuals)
    if TRAINED in asked:
        vectors[TRAINED], accuracies = entity_probes.trained(residuals, context.protocol)
        context.details["held_out_accuracy"] = {
            str(context.layers[at]): share for at, share in accuracies.items()
        }
    return {
        kind: dict(zip(design.entities, each.swapaxes(0, 1), strict=True)) for kind, each in vectors.items()
    }


def _diagnostics(
    context: Context,
    design: Design,
    prompts: Sequence[list[int]],
    words: Sequence[str],
    directions: Directions,
) -> list[dict[str, Json]]:
    """For each item and source word: how much of it the unedited pass holds, and how near it is to the answer."""
    from jaxfill.experiments.trials import Trial, run_trials

    model, middle = context.model, (context.model.config.layers - 1) // 2
    fitted = context.lens.layers if context.lens else context.layers
    context.details["cosine_layer"] = layer = min(fitted, key=lambda layer: abs(layer - middle))
    at_middle = swapping.lens_directions(context, words, [layer])

    def describe(item: dict[str, str], residuals: np.ndarray) -> dict[str, Json]:
        found, answer = {}, at_middle.get(item["answer"])
        for word in {item[arm.source] for arm in ARMS.values()} & directions.keys():
            sizes = np.abs(np.einsum("lsd,ld->ls", residuals, directions[word]))
            found[word] = {
                "amplitude": float(sizes.mean()),
                # Position 0 is an attention sink, whose huge norm can be most of the mean.
                "amplitude_past_sink": float(sizes[:, 1:].mean()) if sizes.shape[1] > 1 else None,
                "answer_cosine": None if answer is None else float(at_middle[word][0] @ answer[0]),
            }
        return found

    def read(batch: "Batch") -> list[dict[str, Json]]:
        out = model.run(batch.prompts, residuals=True, layers=context.layers, logits=False, cache=False)
        rows = zip(batch.indices, out.whole("residuals").swapaxes(0, 1), out.lengths, strict=True)
        return [describe(design.items[index], row[:, :length]) for index, row, length in rows]

    return run_trials(model, [Trial(ids) for ids in prompts], read, "Reading sources")
