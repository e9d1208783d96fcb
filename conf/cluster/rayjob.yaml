# For KubeRay: one run on a cluster of its own, which grows from no GPU pods and is deleted after.
# Replace what is in CAPITALS, then:
#   kubectl apply -f conf/cluster/rayjob.yaml
# Deleting a RayJob does not wait for its job to save. To end it early, stop the run first:
#   kubectl exec HEAD_POD -c ray-head -- elastic stop /shared/runs/spot
#   kubectl delete -f conf/cluster/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: elastic-spot
spec:
  entrypoint: elastic train /app/conf/spot.yaml task.path=/shared/text
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "120"   # time for a stopped job's last checkpoint
  backoffLimit: 3                   # the run has a name, so a new attempt resumes
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600      # the logs stay this long
  rayClusterSpec:
    rayVersion: "2.61.0"            # as in the image; 2.52 or newer
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120       # a pod that the run has given back goes after this long
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"               # the driver and the coordinator live here, and no worker
      template:
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 130
          # Keep the head off spot machines: with a nodeSelector, if they have no taint.
          containers:
            - name: ray-head
              image: IMAGE          # this project installed, and its conf/ in /app/conf
              env:
                # After SIGTERM, Ray drains the pod this long (by default 30 s) and then ends its
                # processes, whatever the grace period. Keep it a little below that period.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "120"}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: shared, mountPath: /shared}
          volumes:
            - name: shared
              persistentVolumeClaim:
                claimName: CLAIM    # ReadWriteMany; holds the text and the runs
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0                 # the run's own demand brings the pods
        minReplicas: 0
        maxReplicas: 9              # conf/spot.yaml asks for eight workers and one spare
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            terminationGracePeriodSeconds: 130
            # Add your cloud's nodeSelector and toleration for spot machines.
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: IMAGE
                env:
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "120"}
                resources:
                  requests: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}
                volumeMounts:
                  - {name: shared, mountPath: /shared}
            volumes:
              - name: shared
                persistentVolumeClaim:
                  claimName: CLAIM
