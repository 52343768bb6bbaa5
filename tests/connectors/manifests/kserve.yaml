# In the manner of the workloads that KServe makes of an InferenceService or an LLMInferenceService.
apiVersion: apps/v1
kind: Deployment
metadata: {name: kserve-python-runtime}
spec:
  selector: {matchLabels: {app: runtime}}
  template:
    metadata: {labels: {app: runtime, kvcairn.io/cache: demo}}
    spec:
      containers:
        - name: queue-proxy
          image: example/queue-proxy
        # Its entry point is a program that builds vLLM's engine, found by the image's own PYTHONPATH.
        - name: kserve-container
          image: example/model-server
          args: [--model=/mnt/models]
          securityContext: {runAsNonRoot: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: model, mountPath: /mnt/models, readOnly: true}]
      volumes: [{name: model, persistentVolumeClaim: {claimName: model}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: kserve-serving-runtime}
spec:
  selector: {matchLabels: {app: module}}
  template:
    metadata: {labels: {app: module, kvcairn.io/cache: demo}}
    spec:
      containers:
        - name: kserve-container
          image: example/engine@sha256:0000000000000000000000000000000000000000000000000000000000000000
          command: [python3, -m, vllm.entrypoints.openai.api_server]
          args: [--port=8080, --model=/mnt/models, --served-model-name=chat]
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: model, mountPath: /mnt/models, readOnly: true}]
        - name: agent
          image: example/agent
      volumes: [{name: model, persistentVolumeClaim: {claimName: model}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: kserve-eval}
spec:
  selector: {matchLabels: {app: eval}}
  template:
    metadata: {labels: {app: eval, kvcairn.io/cache: demo}}
    spec:
      containers:
        - name: main
          image: example/engine
          command: [bash, -c, 'eval "exec vllm serve /mnt/models $MORE_ARGUMENTS $@"', --]
          args: [--served-model-name, chat]
          env:
            - name: MORE_ARGUMENTS
              value: >-
                --kv-transfer-config '{"kv_connector": "ExampleConnector", "kv_role": "kv_both"}'
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: model, mountPath: /mnt/models, readOnly: true}]
      volumes: [{name: model, persistentVolumeClaim: {claimName: model}}]
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: kserve-data-parallel}
spec:
  leaderWorkerTemplate:
    size: 2
    workerTemplate:
      metadata: {labels: {kvcairn.io/cache: demo}}
      spec:
        containers:
          - name: main
            image: example/engine
            command: [sh, -c]
            args:
              - |
                group="--data-parallel-size $LWS_GROUP_SIZE --data-parallel-size-local 1"
                group="$group --data-parallel-address $(LWS_LEADER_ADDRESS) --data-parallel-rpc-port 5555"
                case $LWS_WORKER_INDEX in
                  0) exec vllm serve example/chat $group --api-server-count 1 ;;
                  *) exec vllm serve example/chat $group --data-parallel-start-rank $LWS_WORKER_INDEX --headless ;;
                esac
            resources: {limits: {nvidia.com/gpu: 1, rdma/roce: 1}}
