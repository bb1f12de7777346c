"""transformers' own classes, as the independent answer. Importing this skips a test module that has no torch."""

import json

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
transformers.logging.disable_progress_bar()


def load(folder):
    settings = json.loads((folder / "config.json").read_text())
    kind = settings.pop("model_type")
    # transformers has no kimi_k2 type; Kimi's config names DeepSeek-V3's architecture.
    config = transformers.AutoConfig.for_model("deepseek_v3" if kind == "kimi_k2" else kind, **settings)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"]
    return model.eval().requires_grad_(False)


def blocks(model):
    return model.base_model.h if hasattr(model.base_model, "h") else model.base_model.layers


def run(model, ids, **options):
    """The model's output and its blocks' outputs. The last of `hidden_states` would be normalised already."""
    residuals = []
    hooks = [block.register_forward_hook(lambda _, __, out: residuals.append(out)) for block in blocks(model)]
    try:
        return model(torch.as_tensor(np.asarray(ids)), **options), residuals
    finally:
        for hook in hooks:
            hook.remove()


def jacobians(model, ids, skip_first, target=-1):
    """The published estimator for one prompt, by autograd: a copy of the prompt for each output row."""
    width = model.config.hidden_size
    hook = model.get_input_embeddings().register_forward_hook(lambda _, __, out: out.requires_grad_())
    _, residuals = run(model, [list(ids)] * width, use_cache=False)
    hook.remove()
    valid = slice(skip_first, len(ids) - 1)
    cotangent = torch.zeros_like(residuals[target])
    cotangent[:, valid] = torch.eye(width)[:, None]
    gradients = torch.autograd.grad(residuals[target], residuals[:target], cotangent)
    return [gradient[:, valid].mean(1).numpy() for gradient in gradients]
