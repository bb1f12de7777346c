"""Swaps, probes and the poetry readout in PyTorch, one item at a time, with hooks and none of the runner's code."""

import numpy as np
import tokenizers

from jaxfill.experiments.trials import item_seed
from tests import oracle
from tests.oracle import torch


class Hooked:
    def __init__(self, folder, jacobians, controlled):
        torch.set_num_threads(1)  # Threads only wait for each other on work this small.
        self.model, self.controlled = oracle.load(folder), controlled
        self.tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.jacobians = {layer: torch.tensor(matrix) for layer, matrix in jacobians.items()}

    def pieces(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def ids(self, text):
        return [self.model.config.bos_token_id, *self.pieces(text)]

    def states(self, text):
        return torch.cat(oracle.run(self.model, [self.ids(text)])[1])

    def lens_direction(self, word):
        row = self.model.lm_head.weight[self.pieces(f" {word}")[0]]
        row = row * self.model.model.norm.weight if self.controlled else row
        return {layer: unit(matrix.T @ row) for layer, matrix in self.jacobians.items()}

    def probe_directions(self, entities, carriers):
        """Mass-mean and trained directions by entity and layer, and held-out accuracy by layer."""
        states = torch.stack([self.states(f"{c} {e}")[:, -1] for c in carriers for e in entities], 1)
        count, found, accuracy = len(entities), {"mass_mean": {}, "trained": {}}, {}
        for layer in self.jacobians:
            features = states[layer]
            means = torch.stack([features[index::count][:12].mean(0) for index in range(count)])
            weights = train(features, count)
            weights = weights / (features.std(0) + 1e-6) if self.controlled else weights
            for index, entity in enumerate(entities):
                found["mass_mean"].setdefault(entity, {})[layer] = unit(means[index] - means.mean(0))
                found["trained"].setdefault(entity, {})[layer] = unit(weights[index])
            seen, unseen = features[: -4 * count], features[-4 * count :]
            scores = standardised(unseen, seen if self.controlled else unseen) @ train(seen, count).T
            accuracy[str(layer)] = (scores.argmax(1) == torch.arange(count).repeat(4)).float().mean().item()
        return found, accuracy

    def generate(self, text, change=None, layers=()):
        """Six greedy tokens. `change(layer, hidden)` is added to the prompt's block outputs, and to no others."""
        blocks = oracle.blocks(self.model)
        hooks = [
            blocks[layer].register_forward_hook(lambda _, __, out, layer=layer: out + change(layer, out))
            for layer in layers
        ]
        out = self.model(torch.tensor([self.ids(text)]), logits_to_keep=1)
        for hook in hooks:
            hook.remove()
        tokens = [out.logits[0, -1].argmax().item()]
        while len(tokens) < 6:
            out = self.model(torch.tensor([tokens[-1:]]), past_key_values=out.past_key_values)
            tokens.append(out.logits[0, -1].argmax().item())
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def text_for(self, record, direction, layers, strength=1):
        """What a record's trial should say. `direction(word)` gives unit vectors by layer."""
        prompt = record["prompt"].rstrip()
        if record["arm"] == "baseline":
            return self.generate(prompt)
        source, target, sizes = direction(record["source"]), direction(record["target"]), {}

        def transfer(layer, hidden):
            delta = strength * (hidden @ source[layer])[..., None] * (target[layer] - source[layer])
            sizes[layer] = delta.norm(dim=-1, keepdim=True)
            return delta

        swapped = self.generate(prompt, transfer, layers)
        if record["seed"] is None:
            return swapped
        identity = record["item"], record["arm"].split()[0], record.get("directions"), record["target"]
        rng, config = (
            np.random.default_rng([0xC0117, item_seed(record["seed"], *identity), 0]),
            self.model.config,
        )
        draws = torch.tensor(rng.standard_normal((config.num_hidden_layers, config.hidden_size), np.float32))
        return self.generate(prompt, lambda layer, _: sizes[layer] * unit(draws[layer]), layers)

    def logits(self, text):
        """Of the Jacobian and logit lenses by layer and position, and of the mouth by position."""
        states = self.states(text)
        carried = torch.stack([states[layer] @ matrix.T for layer, matrix in self.jacobians.items()])
        read = (carried, states[list(self.jacobians)], states[-1:])
        return [self.model.lm_head(self.model.model.norm(each)) for each in read]


def best_rank(logits, position, tokens):
    return min((logits[:, position] > logits[:, position, [token]]).sum(1).min().item() for token in tokens)


def unit(vector):
    return vector / vector.norm()


def standardised(features, like):
    return (features - like.mean(0)) / (like.std(0) + 1e-6)


def train(features, count):
    weights = torch.zeros(count, features.shape[1], requires_grad=True)
    optimiser = torch.optim.AdamW([weights], lr=0.05, weight_decay=1e-3)
    features, labels = standardised(features, features), torch.arange(len(features)) % count
    for _ in range(300):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(features @ weights.T, labels).backward()
        optimiser.step()
    return weights.detach()
