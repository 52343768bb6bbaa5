# In the manner of llm-d's guides.
apiVersion: apps/v1
kind: Deployment
metadata: {name: llm-d-prefill}
spec:
  selector: {matchLabels: {llm-d.ai/role: prefill}}
  template:
    metadata: {labels: {llm-d.ai/role: prefill, kvcairn.io/cache: demo}}
    spec:
      containers:
        - name: vllm
          image: example/engine
          command: [vllm, serve]
          args:
            - example/chat
            - --block-size=128
            - --kv-transfer-config
            - '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
          env: [{name: VLLM_NIXL_SIDE_CHANNEL_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]
          resources: {limits: {nvidia.com/gpu: 1, rdma/ib: 1}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: llm-d-decode}
spec:
  selector: {matchLabels: {llm-d.ai/role: decode}}
  template:
    metadata: {labels: {llm-d.ai/role: decode, kvcairn.io/cache: demo}}
    spec:
      initContainers:
        - {name: routing-proxy, image: example/routing-proxy, restartPolicy: Always, args: [--vllm-port=8200]}
      containers:
        - name: vllm
          image: example/engine
          command: [vllm, serve]
          args:
            - example/chat
            - --port=8200
            - --kv-transfer-config.kv_connector=NixlConnector
            - --kv-transfer-config.kv_role=kv_consumer
          resources: {claims: [{name: gpus}]}
      resourceClaims: [{name: gpus, resourceClaimTemplateName: gpus}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: llm-d-tiered}
spec:
  selector: {matchLabels: {guide: tiered}}
  template:
    metadata: {labels: {guide: tiered, kvcairn.io/cache: demo}}
    spec:
      containers:
        - name: vllm
          image: example/engine
          command: [sh, -c]
          args:
            - |
              exec vllm serve example/chat --kv-offloading-size 1 \
                --kv-events-config "{\"enable_kv_cache_events\": true, \"publisher\": \"null\", \"topic\": \"$POD_NAME\"}"
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: PYTHONHASHSEED, value: "42"}
          resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: llm-d-wide}
spec:
  leaderWorkerTemplate:
    size: 2
    workerTemplate:
      metadata: {labels: {kvcairn.io/cache: demo}}
      spec:
        containers:
          - name: vllm
            image: example/engine
            command: [bash, -c]
            args:
              - |
                export PYTORCH_CUDA_ALLOC_CONF=garbage_collection_threshold:0.8,expandable_segments:True
                first=$(( LWS_WORKER_INDEX * RANKS_EACH ))
                exec vllm serve example/chat --data-parallel-hybrid-lb --api-server-count 1 \
                  --data-parallel-size $(( LWS_GROUP_SIZE * RANKS_EACH )) --data-parallel-size-local $RANKS_EACH \
                  --data-parallel-start-rank $first --data-parallel-address $LWS_LEADER_ADDRESS
            env: [{name: RANKS_EACH, value: "2"}]
            securityContext: {runAsUser: 0, capabilities: {add: [IPC_LOCK]}}
            resources: {limits: {nvidia.com/gpu: 2}}
