from jaxfill.experiments.audit import EXPERIMENT

EXPERIMENT.main()
