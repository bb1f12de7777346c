from jaxfill.experiments.language import EXPERIMENT

EXPERIMENT.main()
