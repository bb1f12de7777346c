#!/bin/bash
#SBATCH --job-name=kimi
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=1T
#SBATCH --time=720
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --signal=TERM@90
#SBATCH --requeue

export PYTHONUNBUFFERED=1
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export JAXFILL_COORDINATOR=$first_node:$((20000 + SLURM_JOB_ID % 10000))

# One string, since srun takes a lone ":" among its arguments for its own.
# timeout sets no limit. It kills a process that outlasts SIGTERM, so that there is still time to requeue.
read -r -d '' task <<'END' || true
export JAXFILL_PROCESSES=$SLURM_NTASKS JAXFILL_PROCESS=$SLURM_PROCID
exec timeout --foreground --kill-after=60 0 python -m jaxfill study --model=moonshotai/Kimi-K2-Thinking --mesh=expert=16 --dtype=bfloat16 --out=study
END

# The processes end together. Killing the rest at the first exit would cut a save short and hide the status.
# --wait ends those that wait for one that never started. A command without a mesh needs a script for one node.
status=0
srun --kill-on-bad-exit=0 --wait=60 ${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK} \
  bash -c "$task" || status=$?

# A mistake would only happen again. "Incomplete" keeps a cancelled job from coming back.
case $status in
  0 | 1 | 2) ;;
  *) if ((${SLURM_RESTART_COUNT:-0} < 10)); then scontrol requeue Incomplete "$SLURM_JOB_ID"; fi ;;
esac
exit "$status"
