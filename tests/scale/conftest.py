import functools

import jax
import pytest

import jaxfill
from tests.packing import write_int4_checkpoint
from tests.tiny import CONFIGS, write_checkpoint


@pytest.fixture(scope="module", autouse=True)
def _quick_compilation():
    """Skips LLVM's optimisations, which are slow. XLA partitions and plans memory as ever."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def _favour_first_experts(stored):
    for name, bias in stored.items():
        if name.endswith("e_score_correction_bias"):
            bias[:3] += 100


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """`lopsided` has the shapes of `kimi`, and so shares its compiled programs."""
    root = tmp_path_factory.mktemp("scale")
    return {
        "kimi": write_int4_checkpoint(root / "kimi", CONFIGS["kimi_k2"]),
        "lopsided": write_int4_checkpoint(
            root / "lopsided", CONFIGS["kimi_k2"], change=_favour_first_experts
        ),
        "dense": write_checkpoint(root / "dense", CONFIGS["gemma2"]),
    }


@pytest.fixture(scope="session")
def loaded(folders):
    return functools.cache(lambda name, **options: jaxfill.load(folders[name], **options))
