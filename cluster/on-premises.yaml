# ray up cluster/on-premises.yaml, once every REPLACE is filled in. See docs/clusters.md.
# Each machine needs SSH and Docker, and each worker NVIDIA's container toolkit. Keep them behind your firewall.
cluster_name: gramsld
auth_mode: token
min_workers: 2
max_workers: 2

provider:
  type: local
  head_ip: REPLACE_HEAD_IP
  worker_ips: [REPLACE_FIRST_WORKER_IP, REPLACE_SECOND_WORKER_IP]

auth:
  ssh_user: REPLACE_USER
  # Ray copies this key to the head, so create one only for this cluster.
  ssh_private_key: ~/.ssh/gramsld

docker:
  image: REPLACE_REGISTRY/gramsld-ray:0.1.0
  container_name: gramsld
  run_options:
    # The SSH user's group, through which the container reads Ray's token.
    - --group-add=$(id -g)
    # A directory that every machine has mounted, and that uid 1000 can write to. Omit it if you use an object store.
    - --volume=/REPLACE_SHARED_FOLDER:/data
  worker_run_options: [--gpus=all]

initialization_commands:
  # Ray bind-mounts its token with mode 600 and the SSH user as owner, but the image runs as uid 1000.
  - chmod 700 /tmp/ray_tmp_mount/gramsld && chmod 640 /tmp/ray_tmp_mount/gramsld/~/.ray/auth_token

# The image has all dependencies. The defaults of these keys would install a nightly Ray.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  # The label repeats max_workers, so that a job can plan for nodes that are not up yet.
  # `ray up` enables autoscaler v2, which starts only one worker with the local provider.
  - >-
    ulimit -n 65536;
    RAY_enable_autoscaler_v2=0
    ray start --head --port=6379 --num-cpus=0 --num-gpus=0 --labels=gramsld-max-workers=2
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
