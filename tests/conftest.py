import functools
import importlib.metadata
import os
from pathlib import Path

import pytest
from hypothesis import settings

# Sharding tests need several devices. On a CPU, jaxfill uses one unless it is given a mesh.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# The models are tiny, so compiling is nearly all of the suite's time. These flags make it four times faster,
# and change only how machine code is emitted. `XLA_FLAGS= pytest` tests with the defaults.
QUICK_COMPILE = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    QUICK_COMPILE += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILE)
# Shared by the workers, and kept out of the user's own cache.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "xla"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference_data():
    """Third-party configs, prompt sets and reference Jacobians, which the repository does not carry."""
    if "JAXFILL_TEST_DATA" not in os.environ:
        pytest.skip("JAXFILL_TEST_DATA is not set")
    return Path(os.environ["JAXFILL_TEST_DATA"])


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """`tiny_folder(family)` is the folder of a small random checkpoint. Do not change it."""
    from tests import tiny

    return functools.cache(
        lambda family: tiny.write_checkpoint(tmp_path_factory.mktemp(family), tiny.CONFIGS[family])
    )


@pytest.fixture(scope="session")
def tiny_model(tiny_folder):
    """`tiny_model(family, **options)` is that checkpoint, loaded."""
    import jaxfill

    return functools.cache(lambda family, **options: jaxfill.load(tiny_folder(family), **options))


@pytest.fixture(scope="session")
def tiny_lens(tiny_model):
    """`tiny_lens(family)` is a lens of that checkpoint, fitted on four short passages."""
    import jaxfill

    return functools.cache(
        lambda family: jaxfill.fit(tiny_model(family), prompts=4, max_tokens=24, skip_first=4)
    )


@pytest.fixture
def cli(capsys):
    """Runs `jaxfill ARGUMENTS...` in this process and returns its status, output and error output."""
    from jaxfill.cli.main import main

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run
