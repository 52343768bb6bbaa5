# Two vLLM replicas that share the CacheCluster `demo`. The label is all that the cache needs.
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm}
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm, kvcairn.io/cache: demo}
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          args: [Qwen/Qwen3.5-0.8B, --enable-prompt-tokens-details]
          ports: [{containerPort: 8000}]
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
