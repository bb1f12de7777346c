"""The settings of the published lenses, which are a fit's defaults."""

MAX_TOKENS = 128
SKIP_FIRST = 16
WIKITEXT_CONVERGENCE = 0.002  # Neuronpedia's rule for stopping early.
