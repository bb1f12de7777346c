"""The flags that every experiment takes."""

from absl import flags

from jaxfill import app
from jaxfill.experiments.protocol import CONTROLLED, PROTOCOLS


def define_run(values: app.Flags) -> None:
    app.define_model(values)
    app.define_lens(values)
    about = "A folder. The run is written to a folder inside it, named after the experiment."
    flags.DEFINE_string("out", None, about, values, required=True)
    about = "builtin, official (downloaded from the paper's repository), or a folder of your own sets."
    flags.DEFINE_string("sets", "builtin", about, values)
    about = "published follows the article, and controlled mends its weaknesses."
    flags.DEFINE_enum("protocol", CONTROLLED.name, list(PROTOCOLS), about, values)
    flags.DEFINE_integer("seed", 0, "For controls, permutations and resampling.", 0, None, values)
    flags.DEFINE_bool("overwrite", False, "Replace a run that has other settings.", values)
