"""Runs the tests' cluster with a simulated autoscaler, which adds a node only while resource demands are pending."""

import json
import os
import select
import sys

from ray.autoscaler.v2.sdk import get_cluster_status

from gramsld_ray.engine.autoscaling import MAX_WORKERS_LABEL
from gramsld_ray.engine.connection import WARM_PYTHON_VARIABLE
from gramsld_ray.engine.local.cluster import start_local_cluster


def has_pending_demand(cluster):
    demands = get_cluster_status(cluster.address, timeout=120).resource_demands
    return any(demand.bundles_by_count for demand in (*demands.placement_group_demand, *demands.ray_task_actor_demand))


with start_local_cluster(int(sys.argv[1]), {MAX_WORKERS_LABEL: "2"}) as cluster:
    print(json.dumps([cluster.address, cluster.head_node.get_logs_dir_path(), os.getenv(WARM_PYTHON_VARIABLE, "")]))
    max_node_count = 2
    while True:
        if len(cluster.worker_nodes) < max_node_count and has_pending_demand(cluster):
            cluster.add_node(num_cpus=1, num_gpus=1)
        if select.select([sys.stdin], [], [], 0.3)[0]:
            command, _, value = sys.stdin.readline().strip().partition(" ")
            if command == "allow":
                max_node_count = int(value)
            elif command == "add":
                cluster.add_node(num_cpus=1, num_gpus=1)
            elif command == "kill":
                (node,) = (node for node in cluster.worker_nodes if node.node_id == value)
                cluster.remove_node(node, allow_graceful=False)
            else:
                break
            print("done")
