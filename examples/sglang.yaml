# Two SGLang replicas that share the CacheCluster `demo`. The label is all that the cache needs.
apiVersion: apps/v1
kind: Deployment
metadata: {name: sglang}
spec:
  replicas: 2
  selector:
    matchLabels: {app: sglang}
  template:
    metadata:
      labels: {app: sglang, kvcairn.io/cache: demo}
    spec:
      containers:
        - name: sglang
          image: lmsysorg/sglang:v1.0.1
          command: [sglang, serve]
          args: [--model-path, Qwen/Qwen3.5-0.8B, --host, 0.0.0.0, --enable-cache-report, --enable-metrics]
          ports: [{containerPort: 30000}]
          readinessProbe:
            httpGet: {path: /health, port: 30000}
            timeoutSeconds: 10
          resources:
            # The pages pass through a buffer in host memory, whose size follows from this limit.
            limits: {nvidia.com/gpu: 1, memory: 32Gi}
