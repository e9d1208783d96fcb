# For Ray's cluster launcher: an on-demand head, and up to nine spot GPU nodes on AWS.
# From the project's root, after replacing what is in CAPITALS:
#   ray get-auth-token --generate
#   pip wheel --no-deps --wheel-dir dist .
#   ray up conf/cluster/aws.yaml
#   ray dashboard conf/cluster/aws.yaml      # forwards the Jobs API to 127.0.0.1:8265
# These nodes drain before they go only if the run reads AWS's notices: see docs/spot.md.
cluster_name: elastic
max_workers: 9             # conf/spot.yaml asks for eight workers and one spare
upscaling_speed: 9.0       # launch all that is asked for at once
idle_timeout_minutes: 5    # a node that a run has given back goes after this long

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a   # gradients that cross zones are slower, and are charged for
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  # The driver and the coordinator live here, so the head must not be a spot machine.
  head:
    resources: {CPU: 0}    # no worker is placed on it
    node_config:
      InstanceType: m6i.xlarge
      ImageId: AMI_ID      # Ubuntu with NVIDIA's driver, and Python 3.11 or newer as `python`
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
      # Without an IamInstanceProfile here, Ray gives the head a role with all of EC2 and S3.
      # One that is given replaces that role, so it must allow launching and ending instances.
  spot_gpu:
    min_workers: 0         # the runs' own demand brings the nodes
    max_workers: 9
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g5.xlarge   # one kind of GPU: another model would round differently
      ImageId: AMI_ID
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
      # An s3:// storage_path needs an IamInstanceProfile here that allows the bucket, and the
      # head's role then needs iam:PassRole for this profile's role, or no node can be launched.
      # In a container, add MetadataOptions: {HttpPutResponseHopLimit: 2}. These nodes use none.

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token   # Ray refuses callers without it
  ~/wheels: ./dist
cluster_synced_files: []

setup_commands:
  # One Ray on all nodes, 2.52 or newer. For the token on an older one, see docs/cluster.md.
  # One torch too: a node that comes next month must compute as the others do.
  - python -m pip install ~/wheels/elastic_trainer-*.whl "ray==2.61.0" "torch==2.13.0" boto3
  # A new machine's own updates hold apt's locks. `install` can wait for its lock; `update` cannot.
  - for attempt in $(seq 60); do sudo apt-get update && break; sleep 5; done
  - sudo apt-get -o DPkg::Lock::Timeout=600 install -y nfs-common
  # The run configs keep runs, and look for data, under /shared.
  - sudo mkdir -p /shared && (mountpoint -q /shared || sudo mount -t nfs4 NFS_SERVER:/ /shared)
  - sudo install -d -o ubuntu /shared/runs

head_start_ray_commands:
  - ray stop
  # The dashboard stays on loopback; `ray dashboard` reaches it over SSH.
  - >-
    ulimit -n 65536; ray start --head --port=6379 --metrics-export-port=8080
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
