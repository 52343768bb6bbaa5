groups:
  - name: kvcairn
    rules:
      - alert: KvcairnEngineNotConnected
        expr: max by (engine_namespace, engine_pod, cache_namespace, cache) (kvcairn_engine_pod_connected) == 0
        for: 20m  # A large model takes long to load.
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.engine_namespace }}/{{ $labels.engine_pod }} has the label for {{ $labels.cache }}, but is not connected or serves uncached"
          runbook: docs/reference/alerts.md#kvcairnenginenotconnected
      - alert: KvcairnEnginesUncached
        expr: max by (cache_namespace, cache, reason) (kvcairn_cache_degraded{reason=~"Engines(Uncached|NotInjected|Skipped)"}) == 1
        for: 5m  # These do not pass by themselves.
        labels: {severity: warning}
        annotations:
          summary: "Engines of {{ $labels.cache_namespace }}/{{ $labels.cache }} serve without the cache: {{ $labels.reason }}"
          runbook: docs/reference/alerts.md#kvcairnenginesuncached
      - alert: KvcairnCacheDegraded
        expr: max by (cache_namespace, cache, reason) (kvcairn_cache_degraded{reason!~"Engines(Uncached|NotInjected|Skipped)"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The CacheCluster {{ $labels.cache_namespace }}/{{ $labels.cache }} is degraded: {{ $labels.reason }}"
          runbook: docs/reference/alerts.md#kvcairncachedegraded
      - alert: KvcairnCacheNotReady
        expr: max by (cache_namespace, cache) (kvcairn_cache_ready) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The CacheCluster {{ $labels.cache_namespace }}/{{ $labels.cache }} is not ready"
          runbook: docs/reference/alerts.md#kvcairncachenotready
      - alert: KvcairnOperatorDown
        expr: absent(kvcairn_operator_passes_total)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The kvcairn operator is down, so new engine pods get no cache
          runbook: docs/reference/alerts.md#kvcairnoperatordown
      - alert: KvcairnOperatorHasNoLeader
        expr: max(kvcairn_operator_leader) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No replica of the kvcairn operator leads, so no cache is changed or repaired
          runbook: docs/reference/alerts.md#kvcairnoperatorhasnoleader
      - alert: KvcairnOperatorFailing
        expr: sum(rate(kvcairn_operator_failures_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The kvcairn operator keeps failing
          runbook: docs/reference/alerts.md#kvcairnoperatorfailing
      - alert: KvcairnDiskFailing
        expr: min by (namespace, pod) (kvcairn_disk_healthy) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.namespace }}/{{ $labels.pod }} fails or hangs"
          runbook: docs/reference/alerts.md#kvcairndiskfailing
      - alert: KvcairnDeviceFailing
        expr: min by (namespace, pod) (kvcairn_device_healthy) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The GPU of {{ $labels.namespace }}/{{ $labels.pod }} fails"
          runbook: docs/reference/alerts.md#kvcairndevicefailing
      - alert: KvcairnRedisDown
        expr: min by (namespace, cache) (kvcairn_redis_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Nodes of {{ $labels.namespace }}/{{ $labels.cache }} cannot use Redis"
          runbook: docs/reference/alerts.md#kvcairnredisdown
      - alert: KvcairnS3Down
        expr: min by (namespace, cache) (kvcairn_s3_up) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Nodes of {{ $labels.namespace }}/{{ $labels.cache }} cannot use S3"
          runbook: docs/reference/alerts.md#kvcairns3down
      - alert: KvcairnDamagedEntries
        expr: sum by (namespace, pod) (increase(kvcairn_errors_total{kind=~"checksum|disk_read"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has dropped damaged entries"
          runbook: docs/reference/alerts.md#kvcairndamagedentries
      - alert: KvcairnStoresDropped
        expr: >-
          sum by (namespace, cache) (rate(kvcairn_stores_total{outcome=~"too_large|no_room"}[10m]))
          > 0.1 * sum by (namespace, cache) (rate(kvcairn_stores_total[10m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the stores in {{ $labels.namespace }}/{{ $labels.cache }} do not fit"
          runbook: docs/reference/alerts.md#kvcairnstoresdropped
      - alert: KvcairnFileRefused
        expr: max by (namespace, pod) (kvcairn_refused_files) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} cannot use its new tenants file or certificate"
          runbook: docs/reference/alerts.md#kvcairnfilerefused
      - alert: KvcairnPurgeNotSaved
        expr: max by (namespace, pod) (kvcairn_rules_unsaved) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} cannot write a purge to its disk"
          runbook: docs/reference/alerts.md#kvcairnpurgenotsaved
      - alert: KvcairnClientsRefused
        expr: sum by (namespace, pod, limit) (rate(kvcairn_refusals_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} refuses clients at its limit of {{ $labels.limit }}"
          runbook: docs/reference/alerts.md#kvcairnclientsrefused
