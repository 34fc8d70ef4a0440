#!/usr/bin/env bash
#SBATCH --job-name=llama
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#
# A daemon on each node for as long as the job lasts, with no administrator's help: sbatch train.sbatch
set -euo pipefail

# Jobs may share a node, so each has its own port, below those that Linux hands out.
port=$((20000 + SLURM_JOB_ID % 10000))
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# Prometheus finds the daemons through a file in this shared folder; see prometheus.yaml.
folder=${TARGETS_FOLDER:-/shared/mfud/targets}
targets=$folder/$SLURM_JOB_ID.yaml
mkdir -p "$folder"
trap 'rm -f "$targets"' EXIT
# On scancel or at the time limit, keep the file until srun is back: the daemons still wait for their last scrape.
trap : TERM
for node in "${nodes[@]}"; do
    echo "- { targets: ['$node:$port'], labels: { node: '$node' } }"
done > "$targets"

# The one task of a node holds all its ranks and their loaders. srun does not inherit its CPUs in every version.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    mfud run --listen "${LISTEN_HOST:-0.0.0.0}:$port" --drain 20s -- \
    torchrun --nnodes "${#nodes[@]}" --nproc-per-node 8 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "${nodes[0]}:$((port - 10000))" \
    train.py
