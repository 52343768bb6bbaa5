# For `promtool test rules`. In the first test each alert fires for the sick series, and not for the healthy one
# beside it. In the second, troubles pass in time, and none fires.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'kvcairn_engine_pod_connected{engine_namespace="a", engine_pod="llm-0", cache_namespace="a", cache="demo"}', values: 0+0x30}
      - {series: 'kvcairn_engine_pod_connected{engine_namespace="a", engine_pod="slow", cache_namespace="a", cache="demo"}', values: 0+0x15 1+0x15}
      - {series: 'kvcairn_cache_ready{cache_namespace="a", cache="demo"}', values: 0+0x30}
      - {series: 'kvcairn_cache_ready{cache_namespace="a", cache="well"}', values: 1+0x30}
      - {series: 'kvcairn_cache_degraded{cache_namespace="a", cache="demo", reason="EnginesUncached"}', values: 1+0x30}
      - {series: 'kvcairn_cache_degraded{cache_namespace="a", cache="other", reason="NodeDrained"}', values: 1+0x30}
      - {series: 'kvcairn_operator_leader{pod="one"}', values: 0+0x30}
      - {series: 'kvcairn_operator_leader{pod="two"}', values: 0+0x30}
      - {series: kvcairn_operator_passes_total, values: 0+6x30}
      - {series: kvcairn_operator_failures_total, values: 0+1x30}
      - {series: 'kvcairn_disk_healthy{namespace="a", pod="demo-0"}', values: 0+0x30}
      - {series: 'kvcairn_disk_healthy{namespace="a", pod="demo-1"}', values: 1+0x30}
      - {series: 'kvcairn_device_healthy{namespace="a", pod="demo-0"}', values: 1+0x30}
      - {series: 'kvcairn_device_healthy{namespace="a", pod="demo-1"}', values: 0+0x30}
      - {series: 'kvcairn_redis_up{namespace="a", cache="demo"}', values: 0+0x30}
      - {series: 'kvcairn_redis_up{namespace="a", cache="well"}', values: 1+0x30}
      - {series: 'kvcairn_s3_up{namespace="a", cache="demo"}', values: 0+0x30}
      - {series: 'kvcairn_errors_total{namespace="a", pod="demo-0", kind="checksum"}', values: 0+0x20 1+0x10}
      - {series: 'kvcairn_errors_total{namespace="a", pod="demo-1", kind="unauthorized"}', values: 0+1x30}
      - {series: 'kvcairn_stores_total{namespace="a", cache="demo", outcome="no_room"}', values: 0+20x30}
      - {series: 'kvcairn_stores_total{namespace="a", cache="demo", outcome="stored"}', values: 0+80x30}
      - {series: 'kvcairn_stores_total{namespace="a", cache="well", outcome="no_room"}', values: 0+5x30}
      - {series: 'kvcairn_stores_total{namespace="a", cache="well", outcome="stored"}', values: 0+95x30}
      - {series: 'kvcairn_refused_files{namespace="a", pod="demo-0"}', values: 1+0x30}
      - {series: 'kvcairn_refused_files{namespace="a", pod="demo-1"}', values: 0+0x30}
      - {series: 'kvcairn_rules_unsaved{namespace="a", pod="demo-0"}', values: 0+0x30}
      - {series: 'kvcairn_rules_unsaved{namespace="a", pod="demo-1"}', values: 1+0x30}
      - {series: 'kvcairn_refusals_total{namespace="a", pod="demo-0", limit="open_files"}', values: 0+3x30}
      - {series: 'kvcairn_refusals_total{namespace="a", pod="demo-1", limit="open_files"}', values: 7+0x30}
    alert_rule_test:
      - alertname: KvcairnEngineNotConnected
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, engine_namespace: a, engine_pod: llm-0, cache_namespace: a, cache: demo}
            exp_annotations:
              summary: "a/llm-0 has the label for demo, but is not connected or serves uncached"
              runbook: docs/reference/alerts.md#kvcairnenginenotconnected
      - alertname: KvcairnEnginesUncached
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, cache_namespace: a, cache: demo, reason: EnginesUncached}
            exp_annotations:
              summary: "Engines of a/demo serve without the cache: EnginesUncached"
              runbook: docs/reference/alerts.md#kvcairnenginesuncached
      - alertname: KvcairnCacheDegraded
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, cache_namespace: a, cache: other, reason: NodeDrained}
            exp_annotations:
              summary: "The CacheCluster a/other is degraded: NodeDrained"
              runbook: docs/reference/alerts.md#kvcairncachedegraded
      - alertname: KvcairnOperatorHasNoLeader
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "No replica of the kvcairn operator leads, so no cache is changed or repaired"
              runbook: docs/reference/alerts.md#kvcairnoperatorhasnoleader
      - alertname: KvcairnCacheNotReady
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, cache_namespace: a, cache: demo}
            exp_annotations:
              summary: The CacheCluster a/demo is not ready
              runbook: docs/reference/alerts.md#kvcairncachenotready
      - {alertname: KvcairnOperatorDown, eval_time: 25m, exp_alerts: []}
      - alertname: KvcairnOperatorDown
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The kvcairn operator is down, so new engine pods get no cache"
              runbook: docs/reference/alerts.md#kvcairnoperatordown
      - {alertname: KvcairnOperatorFailing, eval_time: 10m, exp_alerts: []}
      - alertname: KvcairnOperatorFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The kvcairn operator keeps failing
              runbook: docs/reference/alerts.md#kvcairnoperatorfailing
      - alertname: KvcairnDiskFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, pod: demo-0}
            exp_annotations:
              summary: The disk of a/demo-0 fails or hangs
              runbook: docs/reference/alerts.md#kvcairndiskfailing
      - alertname: KvcairnDeviceFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, pod: demo-1}
            exp_annotations:
              summary: The GPU of a/demo-1 fails
              runbook: docs/reference/alerts.md#kvcairndevicefailing
      - alertname: KvcairnRedisDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, cache: demo}
            exp_annotations:
              summary: Nodes of a/demo cannot use Redis
              runbook: docs/reference/alerts.md#kvcairnredisdown
      - alertname: KvcairnS3Down
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, cache: demo}
            exp_annotations:
              summary: Nodes of a/demo cannot use S3
              runbook: docs/reference/alerts.md#kvcairns3down
      - alertname: KvcairnDamagedEntries
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, pod: demo-0}
            exp_annotations:
              summary: a/demo-0 has dropped damaged entries
              runbook: docs/reference/alerts.md#kvcairndamagedentries
      - alertname: KvcairnStoresDropped
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, cache: demo}
            exp_annotations:
              summary: Over a tenth of the stores in a/demo do not fit
              runbook: docs/reference/alerts.md#kvcairnstoresdropped
      - alertname: KvcairnFileRefused
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, pod: demo-0}
            exp_annotations:
              summary: a/demo-0 cannot use its new tenants file or certificate
              runbook: docs/reference/alerts.md#kvcairnfilerefused
      - alertname: KvcairnPurgeNotSaved
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, pod: demo-1}
            exp_annotations:
              summary: a/demo-1 cannot write a purge to its disk
              runbook: docs/reference/alerts.md#kvcairnpurgenotsaved
      - alertname: KvcairnClientsRefused
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, pod: demo-0, limit: open_files}
            exp_annotations:
              summary: a/demo-0 refuses clients at its limit of open_files
              runbook: docs/reference/alerts.md#kvcairnclientsrefused
  - interval: 1m
    input_series:
      - {series: 'kvcairn_engine_pod_connected{engine_namespace="a", engine_pod="llm-0", cache_namespace="a", cache="demo"}', values: 1+0x10 0+0x19}
      - {series: 'kvcairn_cache_ready{cache_namespace="a", cache="demo"}', values: 1+0x20 0+0x9}
      - {series: 'kvcairn_cache_degraded{cache_namespace="a", cache="demo", reason="EnginesUncached"}', values: 1+0x20 stale}
      - {series: 'kvcairn_cache_degraded{cache_namespace="a", cache="demo", reason="NodeDrained"}', values: _x21 1+0x9}
      - {series: 'kvcairn_operator_leader{pod="one"}', values: 1+0x10 0+0x19}
      - {series: 'kvcairn_operator_leader{pod="two"}', values: 0+0x11 1+0x18}
      - {series: 'kvcairn_operator_passes_total{pod="one"}', values: 0+0x30}
      - {series: 'kvcairn_operator_failures_total{pod="two"}', values: 0+1x3 3+0x26}
      - {series: 'kvcairn_disk_healthy{namespace="a", pod="demo-0"}', values: 1+0x30}
      - {series: 'kvcairn_device_healthy{namespace="a", pod="demo-0"}', values: 1+0x30}
      - {series: 'kvcairn_redis_up{namespace="a", cache="demo"}', values: 1+0x22 0 0 0 1+0x4}
      - {series: 'kvcairn_s3_up{namespace="a", cache="demo"}', values: 1+0x22 0 0 0 1+0x4}
      - {series: 'kvcairn_errors_total{namespace="a", pod="demo-0", kind="checksum"}', values: 2+0x30}
      - {series: 'kvcairn_stores_total{namespace="a", cache="demo", outcome="no_room"}', values: 0+5x30}
      - {series: 'kvcairn_stores_total{namespace="a", cache="demo", outcome="stored"}', values: 0+95x30}
      - {series: 'kvcairn_refused_files{namespace="a", pod="demo-0"}', values: 0+0x30}
      - {series: 'kvcairn_rules_unsaved{namespace="a", pod="demo-0"}', values: 0+0x30}
      - {series: 'kvcairn_refusals_total{namespace="a", pod="demo-0", limit="threads"}', values: 7+0x30}
    alert_rule_test:
      - {alertname: KvcairnEngineNotConnected, eval_time: 25m, exp_alerts: []}
      - {alertname: KvcairnEnginesUncached, eval_time: 25m, exp_alerts: []}
      - {alertname: KvcairnCacheDegraded, eval_time: 25m, exp_alerts: []}
      - {alertname: KvcairnCacheNotReady, eval_time: 25m, exp_alerts: []}
      - {alertname: KvcairnOperatorDown, eval_time: 25m, exp_alerts: []}
      - {alertname: KvcairnOperatorHasNoLeader, eval_time: 25m, exp_alerts: []}
      - {alertname: KvcairnOperatorFailing, eval_time: 25m, exp_alerts: []}
      - {alertname: KvcairnDiskFailing, eval_time: 25m, exp_alerts: []}
      - {alertname: KvcairnDeviceFailing, eval_time: 25m, exp_alerts: []}
      - {alertname: KvcairnRedisDown, eval_time: 25m, exp_alerts: []}
      - {alertname: KvcairnS3Down, eval_time: 25m, exp_alerts: []}
      - {alertname: KvcairnDamagedEntries, eval_time: 25m, exp_alerts: []}
      - {alertname: KvcairnStoresDropped, eval_time: 25m, exp_alerts: []}
      - {alertname: KvcairnFileRefused, eval_time: 25m, exp_alerts: []}
      - {alertname: KvcairnPurgeNotSaved, eval_time: 25m, exp_alerts: []}
      - {alertname: KvcairnClientsRefused, eval_time: 25m, exp_alerts: []}
