from jaxfill.experiments.poetry import EXPERIMENT

EXPERIMENT.main()
