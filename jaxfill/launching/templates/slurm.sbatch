#!/bin/bash
{% for option in options %}
#SBATCH {{ option }}
{% endfor %}

{% for line in setup %}
{{ line }}
{% endfor %}
{% for name, value in environment.items() %}
export {{ name }}={{ value | word }}
{% endfor %}
export PYTHONUNBUFFERED=1
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export {{ processes.COORDINATOR }}=$first_node:$(({{ ports.start }} + SLURM_JOB_ID % {{ ports | length }}))

# One string, since srun takes a lone ":" among its arguments for its own.
# timeout sets no limit. It kills a process that outlasts SIGTERM, so that there is still time to requeue.
read -r -d '' task <<'END' || true
export {{ processes.COUNT }}=$SLURM_NTASKS {{ processes.INDEX }}=$SLURM_PROCID
exec timeout --foreground --kill-after={{ saving_seconds }} 0 {{ command }}
END

# The processes end together. Killing the rest at the first exit would cut a save short and hide the status.
{% if nodes > 1 %}
# --wait ends those that wait for one that never started. A command without a mesh needs a script for one node.
{% endif %}
status=0
srun --kill-on-bad-exit=0 --wait={{ 60 if nodes > 1 else 0 }} ${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK} \
  {% for option in srun %}{{ option | word }} {% endfor %}bash -c "$task" || status=$?
{% if restarts %}

# A mistake would only happen again. "Incomplete" keeps a cancelled job from coming back.
case $status in
  0 | {{ mistakes | join(" | ") }}) ;;
  *) if ((${SLURM_RESTART_COUNT:-0} < {{ restarts }})); then scontrol requeue Incomplete "$SLURM_JOB_ID"; fi ;;
esac
{% endif %}
exit "$status"
