from jaxfill.experiments.cone import EXPERIMENT

EXPERIMENT.main()
