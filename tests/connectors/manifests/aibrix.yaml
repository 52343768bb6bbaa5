# In the manner of AIBrix's samples.
apiVersion: apps/v1
kind: Deployment
metadata: {name: aibrix-old-vllm}
spec:
  selector: {matchLabels: {model.aibrix.ai/name: old}}
  template:
    metadata: {labels: {model.aibrix.ai/name: old, kvcairn.io/cache: demo}}
    spec:
      containers:
        - name: engine
          image: example/vllm-openai:kvcache-v0.8.5-20250520
          command: [python3, -m, vllm.entrypoints.openai.api_server, --model, example/chat]
          resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: engine-options}
data:
  options.yaml: |
    model: example/chat
    served-model-name: chat
    enable-prompt-tokens-details: true
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: aibrix-runtime-sidecar}
spec:
  selector: {matchLabels: {model.aibrix.ai/name: chat}}
  template:
    metadata: {labels: {model.aibrix.ai/name: chat, kvcairn.io/cache: demo}}
    spec:
      containers:
        - name: runtime
          image: example/runtime
          env: [{name: INFERENCE_ENGINE, value: vllm}]
        - name: engine
          image: vllm/vllm-openai:latest
          args: [--config, /options/options.yaml]
          env: [{name: PYTHONPATH, value: /extensions}]
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: options, mountPath: /options}]
      volumes: [{name: options, configMap: {name: engine-options}}]
---
apiVersion: orchestration.aibrix.ai/v1alpha1
kind: RayClusterFleet
metadata: {name: aibrix-fleet}
spec:
  template:
    spec:
      headGroupSpec:
        template:
          metadata: {labels: {kvcairn.io/cache: demo}}
          spec:
            containers:
              - name: ray-head
                image: vllm/vllm-openai:latest
                command: [bash, -c, --]
                args:
                  - >-
                    $KUBERAY_GEN_RAY_START_CMD &
                    vllm serve example/chat --tensor-parallel-size 2 --distributed-executor-backend ray
                resources: {limits: {nvidia.com/gpu: 1}}
              - name: runtime
                image: example/runtime
      workerGroupSpecs:
        - groupName: gpus
          template:
            metadata: {labels: {kvcairn.io/cache: demo}}
            spec:
              containers:
                - name: ray-worker
                  image: example/engine
                  command: [bash, -c, --, $KUBERAY_GEN_RAY_START_CMD]
                  resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: orchestration.aibrix.ai/v1alpha1
kind: StormService
metadata: {name: aibrix-storm}
spec:
  template:
    spec:
      roles:
        - name: all-in-one
          template:
            metadata: {labels: {kvcairn.io/cache: demo}}
            spec:
              containers:
                - name: engine
                  image: example/engine
                  # This leaves our package out, so the engine cannot speak for itself.
                  command: [sh, -c, "export PYTHONPATH=/workspace; vllm serve example/chat"]
                  resources: {limits: {nvidia.com/gpu: 1}}
