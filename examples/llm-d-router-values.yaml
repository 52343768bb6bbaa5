# Values for the chart llm-d-router-standalone v0.10.0, in front of the replicas of vllm-routed.yaml.
router:
  inferencePool: {create: false}
  modelServers:
    matchLabels: {app: vllm-routed}
  epp:
    pluginsConfigFile: kvcairn.yaml
    pluginsCustomConfig:
      kvcairn.yaml: |
        apiVersion: llm-d.ai/v1alpha1
        kind: EndpointPickerConfig
        plugins:
          - type: token-producer
            parameters:
              modelName: Qwen/Qwen3.5-0.8B
              vllm: {url: "http://vllm-routed-tokens:8000"}
          - type: endpoint-notification-source
          - type: precise-prefix-cache-producer
            parameters:
              # It must divide vLLM's block size, which for a hybrid is some multiple of 16.
              tokenProcessorConfig: {blockSizeTokens: 16}
              indexerConfig:
                # Later releases have these weights by default. This one would count the last two as a GPU.
                kvCacheBackendConfigs:
                  - {name: gpu, weight: 1.0}
                  - {name: cpu, weight: 0.8}
                  - {name: shared_storage, weight: 0.4}
                  - {name: object_store, weight: 0.2}
              kvEventsConfig:
                topicFilter: kv@
                concurrency: 4
                discoverPods: true
                podDiscoveryConfig: {socketPort: 5557, replaySocketPort: 5558}
          - type: prefix-cache-scorer
            parameters: {prefixMatchInfoProducerName: precise-prefix-cache-producer}
          - type: queue-scorer
          - type: max-score-picker
        dataLayer:
          sources:
            - pluginRef: endpoint-notification-source
              extractors: [{pluginRef: precise-prefix-cache-producer}]
        schedulingProfiles:
          - name: default
            plugins:
              - {pluginRef: prefix-cache-scorer, weight: 2}
              - {pluginRef: queue-scorer, weight: 1}
              - {pluginRef: max-score-picker}
