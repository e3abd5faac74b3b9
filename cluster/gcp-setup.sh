#!/usr/bin/env bash
# The APIs, the network, the image repository and the IAM roles for cluster/gcp.yaml.
# The nodes read all of BUCKET, and write only under runs/. SSH is open only to ADMIN_CIDR.
set -euo pipefail

if [[ $# != 3 || ! $3 =~ ^[0-9.]+/(1[6-9]|2[0-9]|3[0-2])$ ]]; then
  echo "Usage: $0 PROJECT BUCKET ADMIN_CIDR (such as 203.0.113.7/32; no wider than /16)" >&2
  exit 2
fi
project=$1 bucket=$2 admin=$3 region=us-central1 nodes=10.128.0.0/24
export CLOUDSDK_CORE_PROJECT=$project
account() { echo "gramsld-$1@$project.iam.gserviceaccount.com"; }

# A new project has these disabled. `ray up` itself calls the first three.
gcloud services enable {cloudresourcemanager,iam,compute,artifactregistry,storage}.googleapis.com

gcloud compute networks create gramsld --subnet-mode=custom
gcloud compute networks subnets create gramsld --network=gramsld --region=$region --range=$nodes
gcloud compute firewall-rules create gramsld-nodes --network=gramsld --allow=tcp --source-ranges=$nodes
gcloud compute firewall-rules create gramsld-ssh --network=gramsld --allow=tcp:22 --source-ranges="$admin"
gcloud artifacts repositories create gramsld --repository-format=docker --location=$region

for node in head worker; do
  gcloud iam service-accounts create "gramsld-$node"
  member=serviceAccount:$(account $node)
  gcloud artifacts repositories add-iam-policy-binding gramsld --location=$region \
    --member="$member" --role=roles/artifactregistry.reader
  # A condition needs uniform bucket-level access.
  for role in objectViewer bucketViewer; do
    gcloud storage buckets add-iam-policy-binding "gs://$bucket" --member="$member" --role=roles/storage.$role \
      --condition=None
  done
  gcloud storage buckets add-iam-policy-binding "gs://$bucket" --member="$member" --role=roles/storage.objectUser \
    --condition="title=runs,expression=resource.name.startsWith('projects/_/buckets/$bucket/objects/runs/')"
done

# The head creates and deletes workers, and may give them only the workers' account.
head=serviceAccount:$(account head)
gcloud projects add-iam-policy-binding "$project" --member="$head" --role=roles/compute.instanceAdmin.v1 --condition=None
gcloud iam service-accounts add-iam-policy-binding "$(account worker)" --member="$head" \
  --role=roles/iam.serviceAccountUser
