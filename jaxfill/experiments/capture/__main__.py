from jaxfill.experiments.capture import EXPERIMENT

EXPERIMENT.main()
