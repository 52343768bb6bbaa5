# In the manner of LeaderWorkerSet's examples. The one with --nnodes is examples/vllm-group.yaml.
apiVersion: v1
kind: ConfigMap
metadata: {name: join}
data:
  join.sh: |
    if [ "$1" = leader ]; then ray start --head; else ray start --address="$2:6379" --block; fi
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: lws-ray}
spec:
  leaderWorkerTemplate:
    size: 2
    leaderTemplate:
      metadata: {labels: {kvcairn.io/cache: demo}}
      spec:
        containers:
          - name: leader
            image: vllm/vllm-openai:latest
            command:
              - sh
              - -c
              - bash /w/join.sh leader; vllm serve example/chat -pp $(LWS_GROUP_SIZE) --distributed-executor-backend ray
            resources: {limits: {nvidia.com/gpu: 1}}
            volumeMounts: &mounts [{name: join, mountPath: /w}]
        volumes: &volumes [{name: join, configMap: {name: join}}]
    workerTemplate:
      metadata: {labels: {kvcairn.io/cache: demo}}
      spec:
        containers:
          - name: worker
            image: vllm/vllm-openai:latest
            command: [sh, -c, bash /w/join.sh worker $(LWS_LEADER_ADDRESS)]
            resources: {limits: {nvidia.com/gpu: 1}}
            volumeMounts: *mounts
        volumes: *volumes
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: lws-unlabelled-worker}
spec:
  leaderWorkerTemplate:
    size: 2
    leaderTemplate:
      metadata: {labels: {kvcairn.io/cache: demo}}
      spec:
        containers:
          - name: leader
            image: vllm/vllm-openai:latest
            args: [example/chat, -tp, "2", --nnodes=2, --node-rank=0, --master-addr=$(LWS_LEADER_ADDRESS)]
            resources: {limits: {nvidia.com/gpu: 1}}
    workerTemplate:
      spec:
        containers:
          - name: worker
            image: vllm/vllm-openai:latest
            args: [example/chat, -tp, "2", --nnodes=2, --node-rank=1, --master-addr=$(LWS_LEADER_ADDRESS), --headless]
            resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: lws-other-architecture}
spec:
  leaderWorkerTemplate:
    size: 1
    workerTemplate:
      metadata: {labels: {kvcairn.io/cache: demo}}
      spec:
        nodeSelector: {kubernetes.io/arch: ppc64le}
        containers:
          - name: vllm
            image: example/engine
            command: [vllm, serve, example/chat]
