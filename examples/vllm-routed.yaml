# Two vLLM replicas that share the CacheCluster `demo`, and tell llm-d's router what they can resume.
# llm-d-router-values.yaml installs that router; docs/tasks/route.md has the steps.
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm-routed}
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm-routed}
  template:
    metadata:
      labels: {app: vllm-routed, kvcairn.io/cache: demo}
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          args:
            - Qwen/Qwen3.5-0.8B
            - --enable-prompt-tokens-details
            - --enable-scale-out  # For the route at which the router has requests turned into tokens.
            - --kv-events-config
            - >-
              {"enable_kv_cache_events": true, "publisher": "zmq", "topic": "kv@pod@Qwen/Qwen3.5-0.8B",
              "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5558"}
          ports: [{containerPort: 8000}, {containerPort: 5557}, {containerPort: 5558}]
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
---
# The router has any replica turn a request into tokens.
apiVersion: v1
kind: Service
metadata: {name: vllm-routed-tokens}
spec:
  selector: {app: vllm-routed}
  ports: [{port: 8000}]
