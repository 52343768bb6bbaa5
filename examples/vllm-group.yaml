# One vLLM across two machines, as a LeaderWorkerSet. Both templates have the label: every rank moves its own KV.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: vllm-group}
spec:
  leaderWorkerTemplate:
    size: 2
    leaderTemplate:
      metadata:
        labels: {app: vllm, kvcairn.io/cache: demo}
      spec:
        containers:
          - name: vllm
            image: vllm/vllm-openai:v0.36.0
            args:
              - Qwen/Qwen3.5-9B
              - --pipeline-parallel-size=2
              - --nnodes=2
              - --node-rank=0
              - --master-addr=$(LWS_LEADER_ADDRESS)
            readinessProbe:
              httpGet: {path: /health, port: 8000}
            resources:
              limits: {nvidia.com/gpu: 1}
    workerTemplate:
      metadata:
        labels: {kvcairn.io/cache: demo}
      spec:
        containers:
          - name: vllm
            image: vllm/vllm-openai:v0.36.0
            args:
              - Qwen/Qwen3.5-9B
              - --pipeline-parallel-size=2
              - --nnodes=2
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --headless
            resources:
              limits: {nvidia.com/gpu: 1}
