from jaxfill.experiments.typo import EXPERIMENT

EXPERIMENT.main()
