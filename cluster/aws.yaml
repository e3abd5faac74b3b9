# ray up cluster/aws.yaml, once aws-stack.yaml is deployed and every REPLACE is filled in. See docs/clusters.md.
cluster_name: gramsld
auth_mode: token
max_workers: 4
# Long enough to keep the workers between the stages of a run.
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: REPLACE_ACCOUNT.dkr.ecr.us-west-2.amazonaws.com/gramsld-ray:0.1.0
  container_name: gramsld
  # The SSH user's group, through which the container reads Ray's token.
  run_options: [--group-add=$(id -g)]
  worker_run_options: [--gpus=all]

initialization_commands:
  # Ray bind-mounts its token with mode 600 and the SSH user as owner, but the image runs as uid 1000.
  - chmod 700 /tmp/ray_tmp_mount/gramsld && chmod 640 /tmp/ray_tmp_mount/gramsld/~/.ray/auth_token
  - >-
    aws ecr get-login-password --region us-west-2 |
    docker login --username AWS --password-stdin REPLACE_ACCOUNT.dkr.ecr.us-west-2.amazonaws.com

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      <<: &machine
        # An Ubuntu image with Docker, the AWS CLI, NVIDIA's container toolkit and a driver for CUDA 13.
        ImageId: ami-REPLACE
        # Without this group, Ray creates one with SSH open to 0.0.0.0/0.
        SecurityGroupIds: [sg-REPLACE]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true}
      InstanceType: m6i.xlarge
      # Without this profile, Ray grants the head full EC2 and S3 access.
      IamInstanceProfile: {Name: gramsld-head}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *machine
      InstanceType: g6.2xlarge
      IamInstanceProfile: {Name: gramsld-worker}
      InstanceMarketOptions: {MarketType: spot}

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
