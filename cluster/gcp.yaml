# ray up cluster/gcp.yaml, once gcp-setup.sh has run and every REPLACE is filled in. See docs/clusters.md.
cluster_name: gramsld
auth_mode: token
max_workers: 4
# Long enough to keep the workers between the stages of a run.
idle_timeout_minutes: 5

provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: REPLACE_PROJECT

auth:
  ssh_user: ubuntu

docker:
  image: us-central1-docker.pkg.dev/REPLACE_PROJECT/gramsld/gramsld-ray:0.1.0
  container_name: gramsld
  # The SSH user's group, through which the container reads Ray's token.
  run_options: [--group-add=$(id -g)]
  worker_run_options: [--gpus=all]

initialization_commands:
  # Ray bind-mounts its token with mode 600 and the SSH user as owner, but the image runs as uid 1000.
  - chmod 700 /tmp/ray_tmp_mount/gramsld && chmod 640 /tmp/ray_tmp_mount/gramsld/~/.ray/auth_token
  - gcloud auth configure-docker --quiet us-central1-docker.pkg.dev

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      <<: &machine
        disks:
          - boot: true
            autoDelete: true
            type: PERSISTENT
            initializeParams:
              diskSizeGb: 150
              diskType: pd-balanced
              # An image with Docker, gcloud, NVIDIA's container toolkit and a driver for CUDA 13.
              sourceImage: projects/REPLACE_IMAGE_PROJECT/global/images/REPLACE_IMAGE
        # The default network has SSH open to 0.0.0.0/0.
        networkInterfaces:
          - subnetwork: projects/REPLACE_PROJECT/regions/us-central1/subnetworks/gramsld
            accessConfigs: [{name: External NAT, type: ONE_TO_ONE_NAT}]
      machineType: n2-standard-4
      # An account's roles limit it, not this scope.
      serviceAccounts:
        - email: gramsld-head@REPLACE_PROJECT.iam.gserviceaccount.com
          scopes: ["https://www.googleapis.com/auth/cloud-platform"]
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *machine
      # This type comes with one L4.
      machineType: g2-standard-8
      scheduling: {provisioningModel: SPOT, instanceTerminationAction: DELETE, onHostMaintenance: TERMINATE}
      serviceAccounts:
        - email: gramsld-worker@REPLACE_PROJECT.iam.gserviceaccount.com
          scopes: ["https://www.googleapis.com/auth/cloud-platform"]

# The image has all dependencies. The defaults of these keys would install a nightly Ray.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  # The label repeats max_workers, so that a job can plan for nodes that are not up yet.
  - >-
    ulimit -n 65536;
    ray start --head --port=6379 --num-cpus=0 --num-gpus=0 --labels=gramsld-max-workers=4
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
