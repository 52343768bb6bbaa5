# In the manner of what the chart of vLLM's production stack renders.
apiVersion: apps/v1
kind: Deployment
metadata: {name: stack-minimal}
spec:
  selector: {matchLabels: {model: minimal}}
  template:
    metadata: {labels: {model: minimal, kvcairn.io/cache: demo}}
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:latest
          command: [vllm, serve, example/chat, --host, 0.0.0.0, --port, "8000", --no-enable-prefix-caching]
          env:
            - {name: HF_HOME, value: /data}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          resources: {requests: {cpu: "6", memory: 16Gi}, limits: {nvidia.com/gpu: 1}}
          startupProbe: {httpGet: {path: /health, port: 8000}, failureThreshold: 60}
          volumeMounts: [{name: weights, mountPath: /data}]
      volumes: [{name: weights, persistentVolumeClaim: {claimName: weights}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: stack-lora-sidecar}
spec:
  selector: {matchLabels: {model: lora}}
  template:
    metadata: {labels: {model: lora, kvcairn.io/cache: demo}}
    spec:
      containers:
        - name: adapters
          image: example/adapter-downloader
          env: [{name: DOWNLOAD_TO, value: /data/adapters}]
        - name: vllm
          image: vllm/vllm-openai:latest
          command: [vllm, serve, example/chat, --enable-lora, --max-loras, "2"]
          env:
            - {name: VLLM_ALLOW_RUNTIME_LORA_UPDATING, value: "true"}
            - {name: VLLM_PLUGINS, value: lora_filesystem_resolver}
            - {name: VLLM_LORA_RESOLVER_CACHE_DIR, value: /data}
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: weights, mountPath: /data}]
      volumes: [{name: weights, persistentVolumeClaim: {claimName: weights}}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: tuning}
data: {PYTORCH_CUDA_ALLOC_CONF: "expandable_segments:True", VLLM_LOGGING_LEVEL: INFO}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: stack-expandable-segments}
spec:
  selector: {matchLabels: {model: tuned}}
  template:
    metadata: {labels: {model: tuned, kvcairn.io/cache: demo}}
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:latest
          args: [example/chat]
          envFrom: [{configMapRef: {name: tuning}}]
          resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: head-start}
data:
  serve.sh: |
    #!/bin/bash
    set -eu
    until [ "$(ray status | grep -c node_)" -ge "$EXPECTED_NODES" ]; do sleep 5; done
    options=(--pipeline-parallel-size "$EXPECTED_NODES" --distributed-executor-backend ray)
    exec vllm serve example/chat "${options[@]}"
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: stack-ray}
spec:
  headGroupSpec:
    template:
      metadata: {labels: {kvcairn.io/cache: demo}}
      spec:
        containers:
          - name: head
            image: vllm/vllm-openai:latest
            command: [bash, -c, "ray start --head && /scripts/serve.sh"]
            env: [{name: EXPECTED_NODES, value: "2"}]
            resources: {limits: {nvidia.com/gpu: 1}}
            volumeMounts: [{name: scripts, mountPath: /scripts}]
        volumes: [{name: scripts, configMap: {name: head-start, defaultMode: 0755}}]
  workerGroupSpecs:
    - groupName: gpus
      template:
        metadata: {labels: {kvcairn.io/cache: demo}}
        spec:
          containers:
            - name: worker
              image: vllm/vllm-openai:latest
              command: [bash, -c, --, "ray start --address=stack-ray-head-svc:6379 --block"]
              resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: stack-mistyped-setting}
spec:
  template:
    metadata:
      labels: {kvcairn.io/cache: demo}
      annotations: {connector.kvcairn.io/histories: strict, connector.kvcairn.io/timeuot: "2"}
    spec:
      containers:
        - {name: vllm, image: "vllm/vllm-openai:v0.36.0", args: [example/chat]}
