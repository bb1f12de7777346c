"""Starting a command as a job: on this machine or over ssh, on Slurm, or on Kubernetes."""
