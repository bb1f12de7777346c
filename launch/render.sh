#!/bin/sh
# Writes the two examples beside this file, or into the folder given. A test holds them to this output.
set -e
here=$(dirname "$0")
out=${1:-$here}
set -- --nodes=2 --gpus=8 --cpus=64 --memory=1T --name=kimi --dry_run \
  -- study --flagfile="$here/flags/kimi-k2.flags" --out=study

jaxfill launch slurm --time=12:00:00 --python=python "$@" >"$out/slurm.sbatch"
jaxfill launch kubernetes --image=registry.example.com/jaxfill --volume=jaxfill-data:/data \
  --secret=jaxfill-keys "$@" >"$out/kubernetes.yaml"
