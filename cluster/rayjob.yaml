# kubectl apply -f cluster/rayjob.yaml, once every REPLACE is filled in. Needs KubeRay 1.6 or later.
# The cluster exists for this one job. Give both accounts your cloud's workload identity for the bucket.
apiVersion: v1
kind: ServiceAccount
metadata: {name: gramsld-head}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gramsld-worker}
automountServiceAccountToken: false
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: gramsld-label
spec:
  entrypoint: >-
    gramsld label s3://REPLACE_BUCKET/photos --run s3://REPLACE_BUCKET/runs/shelf
    --labels s3://REPLACE_BUCKET/export.json
  # A retry resumes the run, also after the head was lost.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      # Long enough to keep the workers between the stages of a run.
      idleTimeoutSeconds: 300
    headGroupSpec:
      serviceType: ClusterIP
      # It repeats maxReplicas, so that a job can plan for pods that are not up yet.
      labels: {gramsld-max-workers: "4"}
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          serviceAccountName: gramsld-head
          containers:
            - name: ray-head
              image: REPLACE_REGISTRY/gramsld-ray:0.1.0
              securityContext: &unprivileged
                runAsNonRoot: true
                runAsUser: 1000
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              resources:
                limits: {cpu: "3", memory: 12Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: gramsld-worker
            # For spot machines, add your cloud's nodeSelector and toleration.
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: REPLACE_REGISTRY/gramsld-ray:0.1.0
                securityContext: *unprivileged
                resources:
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: 1}
