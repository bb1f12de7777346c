"""Where a family keeps its unembedding and final norm, and what that norm does with its stored weight.

The weight alone cannot tell: Gemma 3 and Qwen3.5 store the gain less one, while Gemma 4 and Qwen3 store the gain.
"""

from dataclasses import dataclass

from jaxfill.checkpoints.weight_maps import GPT2, GPT_NEOX, LLAMA, WeightMap


@dataclass(frozen=True)
class EndsLayout:
    weights: WeightMap = LLAMA
    centered: bool = False
    unit_offset: bool = False
    tied: bool = False  # When the config does not say.


_PLAIN = """apertus deepseek_v2 deepseek_v3 deepseek_v32 exaone4 glm4 glm4_moe gpt_oss granite kimi_k2 llama
    llama4_text minimax_m2 ministral ministral3 mistral mixtral olmo2 olmo3 olmoe phi3 qwen2 qwen2_moe qwen3
    qwen3_moe seed_oss"""

# By the text model's `model_type`. Qwen3.6 checkpoints have Qwen3.5's.
LAYOUTS = {
    **dict.fromkeys(_PLAIN.split(), EndsLayout()),
    **dict.fromkeys(("gemma4_text", "smollm3"), EndsLayout(tied=True)),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), EndsLayout(unit_offset=True)),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), EndsLayout(unit_offset=True, tied=True)),
    **dict.fromkeys(("cohere", "cohere2", "starcoder2"), EndsLayout(centered=True, tied=True)),
    **dict.fromkeys(("gpt2", "gpt_neo"), EndsLayout(GPT2, centered=True, tied=True)),
    "gptj": EndsLayout(GPT2, centered=True),
    "gpt_neox": EndsLayout(GPT_NEOX, centered=True),
    "phi": EndsLayout(WeightMap(LLAMA.prefixes, {"^norm": "final_layernorm"}), centered=True),
    "stablelm": EndsLayout(centered=True),
}
USUAL_NAMES = (LLAMA, GPT2, GPT_NEOX)  # Tried in turn for the unembedding of any other family.
