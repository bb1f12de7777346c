"""Typed access to a `config.json`, with errors that name the key, and a record of the unread keys."""

import logging
import math
import re
from collections.abc import Mapping
from typing import Any

from jaxfill.errors import JaxfillError

logger = logging.getLogger(__name__)

# Far above any real model, and low enough that a wrong digit is refused before it exhausts memory.
MAX_LAYERS = 1024
MAX_SIZE = 2**24

# Keys that concern training, sampling, tokens or bookkeeping, or that repeat what other keys say.
_INERT = re.compile(
    r"""_.*|.*_token_ids?|.*drop(out)?|summary_.*|output_.*|return_dict.*|.*_version|.*_penalty|.*_ngram_size
    |.*suppress_tokens|.*aux.*|architectures|auto_map|(torch_)?dtype|initializer_range|use_cache|cache_implementation
    |pretraining_tp|ep_size|num_(nextn_predict|mtp)_layers|n_ctx|n_special|reorder_and_upcast_attn|qk_head_dim
    |sliding_window(_size)?|max_window_layers|n_group|topk_group|is_llama_config|transformers\.js_config|quantization_config
    |task_specific_params|finetuning_task|problem_type|id2label|label2id|tokenizer_class|prefix|is_decoder
    |(min|max)_length|do_sample|early_stopping|num_beam.*|num_return_sequences|temperature|top_[kp]|typical_p
    |bad_words_ids|remove_invalid_values|chunk_size_feed_forward|tf_legacy_loss|tie_encoder_decoder|torchscript
    |use_bfloat16""",
    re.VERBOSE,
)


class Settings:
    """A null value counts as absent, except in `nullable`. With no default, a key is required."""

    def __init__(self, values: Any, origin: str) -> None:
        if not isinstance(values, Mapping):
            raise JaxfillError(f"{origin} must be a JSON object.")
        self.values = values
        self.origin = origin
        self._read: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def get(self, name: str, kind: Any, default: Any = None) -> Any:
        self._read.add(name)
        if name not in self:
            if default is None:
                raise JaxfillError(f"{self.origin} has no {name}.")
            return default
        if not isinstance(self.values[name], kind):
            raise self._invalid(name)
        return self.values[name]

    def flag(self, name: str, default: bool) -> bool:
        if default and self.values.get(name, default) is None:
            raise self._invalid(name)  # transformers would take null for false.
        return self.get(name, bool, default)

    def count(self, name: str, default: int | None = None, least: int = 0) -> int:
        value = self.get(name, int, default)
        if not least <= value <= (MAX_LAYERS if name in ("num_hidden_layers", "n_layer") else MAX_SIZE):
            raise self._invalid(name)
        return value

    def size(self, name: str, default: int | None = None) -> int:
        return self.count(name, default, least=1)

    def number(self, name: str, default: float | None = None) -> float:
        value = float(self.get(name, int | float, default))
        if not 0 <= value < math.inf:
            raise self._invalid(name)
        return value

    def positive(self, name: str, default: float | None = None) -> float:
        if not (value := self.number(name, default)):
            raise self._invalid(name)
        return value

    def nullable(self, name: str, default: float) -> float | None:
        """For keys where null switches something off, and absence does not."""
        return None if self.values.get(name, default) is None else self.positive(name, default)

    def choice(self, name: str, options: Mapping[str, Any], default: str | None = None) -> Any:
        if (value := self.get(name, str, default)) not in options:
            raise JaxfillError(
                f"{self.origin}: {name} {value!r} is not supported. jaxfill knows {', '.join(options)}."
            )
        return options[value]

    def only(self, name: str, value: Any) -> None:
        """Refuses a key that would change the maths in a way that is not implemented."""
        if self.get(name, object, value) != value:
            raise self.unsupported(name)

    def section(self, name: str) -> "Settings":
        return Settings(self.get(name, Mapping, {}), f"{name} in {self.origin}")

    def unsupported(self, name: str) -> JaxfillError:
        return JaxfillError(f"{self.origin}: {name} = {self.values[name]!r} is not supported.")

    def unread(self) -> list[str]:
        return [name for name in self.values if name in self and name not in self._read]

    def warn_of_unknown_keys(self) -> None:
        if unknown := [name for name in self.unread() if not _INERT.fullmatch(name)]:
            logger.warning(
                "%s has keys that jaxfill does not use for this model type: %s", self.origin, unknown
            )

    def _invalid(self, name: str) -> JaxfillError:
        return JaxfillError(f"{self.origin}: {name} cannot be {self.values.get(name)!r}.")
