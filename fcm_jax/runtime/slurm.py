"""What `srun` tells a task about its fellows and its GPUs."""

import re
from collections.abc import Mapping


def task_count(environment: Mapping[str, str]) -> int:
    return int(environment.get("SLURM_STEP_NUM_TASKS", "1"))


def own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """This task's share of the cards that it sees, or None if SLURM gave it none.

    Left to itself, JAX takes the one whose number is the task's. That wastes the rest with one
    task on a node, and does not exist where each task sees only its own card.
    """
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    visible = len(listed.split(",")) if listed else int(environment.get("SLURM_GPUS_ON_NODE", "0"))
    if not visible:
        return None
    tasks = _tasks_on_this_node(environment)
    # Such as "2" or "a100:2".
    share = int(environment.get("SLURM_GPUS_PER_TASK", "0").rpartition(":")[2]) or visible // tasks
    if not 0 < share * tasks <= visible:
        return list(range(visible))
    first = int(environment["SLURM_LOCALID"]) * share
    return list(range(first, first + share))


def _tasks_on_this_node(environment: Mapping[str, str]) -> int:
    """SLURM writes 4(x2),3 for four on each of two nodes, and then three."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return counts[int(environment.get("SLURM_NODEID", "0"))] if counts else 1
