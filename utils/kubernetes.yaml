# Two workers as an indexed Job. A real API server accepts this file, but its pods have NOT been
# run on a cluster. Set the image (any that has Samestep installed) and the two volume claims.
# Both pods mount the claims, so on two nodes `samestep-runs` must be ReadWriteMany.
apiVersion: v1
kind: Service
metadata:
  name: samestep
spec:
  clusterIP: None # Gives each pod a name: samestep-0.samestep, samestep-1.samestep.
  publishNotReadyAddresses: true
  selector:
    job-name: samestep
---
# The workers do not authenticate each other, so nothing else may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: samestep
spec:
  podSelector:
    matchLabels:
      job-name: samestep
  ingress:
    - from:
        - podSelector:
            matchLabels:
              job-name: samestep
---
apiVersion: batch/v1
kind: Job
metadata:
  name: samestep
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20 # When one worker is lost, all exit and are started again, and the run resumes.
  podFailurePolicy:
    rules:
      - action: Ignore # Stopped and saved.
        onExitCodes: {operator: In, values: [75]}
      - action: Ignore # Preempted or evicted.
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: FailJob # A mistake that another try would repeat.
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      subdomain: samestep
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # Time to finish the step and save.
      containers:
        - name: worker
          image: your-registry/your-image
          command: [python, -m, official.resnet]
          args:
            - --data_dir=/data
            - --model_dir=/runs/resnet
            - --worker_hosts=samestep-0.samestep:2222,samestep-1.samestep:2222
            - --task_index=$(WORKER_INDEX)
            - --heartbeat_port=2223
            - --peer_timeout=600
          env:
            - name: WORKER_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            # Downloads and the indexes of data sets outlast the pod.
            - {name: XDG_CACHE_HOME, value: /runs/cache}
          resources:
            requests: # For one GPU. The cores decode its input.
              cpu: "8"
              memory: 32Gi
            limits:
              nvidia.com/gpu: "1"
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: runs, mountPath: /runs}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm # NCCL needs more shared memory than a container's 64 MB.
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: data
          persistentVolumeClaim: {claimName: samestep-data}
        - name: runs
          persistentVolumeClaim: {claimName: samestep-runs}
