import numpy as np
import pytest

import jaxfill
from tests import oracle
from tests.tiny import CONFIGS, random_ids, relative_error, write_checkpoint

KIMI_WIDTHS = {
    "hidden_size": 7168,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 2048,
    "routed_scaling_factor": 2.827,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
    "rope_scaling": CONFIGS["kimi_k2"]["rope_scaling"]
    | {"factor": 64.0, "original_max_position_embeddings": 4096},
}


@pytest.mark.slow
def test_a_layer_at_kimis_true_width_matches_transformers_and_autograd(tmp_path):
    fewer = {"num_hidden_layers": 2, "n_routed_experts": 4, "num_experts_per_tok": 2}
    folder = write_checkpoint(tmp_path, CONFIGS["kimi_k2"] | KIMI_WIDTHS | fewer)
    model, reference, ids, routed = jaxfill.load(folder), oracle.load(folder), random_ids(1, 19), []
    oracle.blocks(reference)[1].mlp.experts.register_forward_pre_hook(lambda _, args: routed.append(args[1]))
    reference.get_input_embeddings().register_forward_hook(lambda _, __, out: out.requires_grad_())
    expected, residuals = oracle.run(reference, ids, output_attentions=True)

    out = model.run(ids, residuals=True, attention=True, experts=True)
    assert relative_error(out.logits, expected.logits.detach()) < 1e-4
    assert relative_error(out.residuals[1], residuals[1].detach()) < 1e-4
    assert relative_error(out.attention[1], expected.attentions[1].detach()) < 1e-4
    np.testing.assert_array_equal(np.sort(out.experts[1, 0]), np.sort(routed[0]))

    generation = model.generate(ids, max_tokens=2, stop=())
    longer = oracle.run(reference, np.hstack([ids, generation.tokens]))[0].logits.detach()
    assert relative_error(model.unembed(generation.cache.last_residual), longer[:, -1]) < 1e-4

    jacobian = jaxfill.fit(model, ids).jacobians[0]
    for mixture in np.random.default_rng(0).standard_normal((3, 7168), np.float32):
        total = (residuals[1][0, 16:18] @ oracle.torch.tensor(mixture)).sum()
        (gradient,) = oracle.torch.autograd.grad(total, residuals[0], retain_graph=True)
        assert relative_error(mixture @ jacobian, gradient[0, 16:18].mean(0)) < 1e-3
