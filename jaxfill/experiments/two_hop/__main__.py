from jaxfill.experiments.two_hop import EXPERIMENT

EXPERIMENT.main()
