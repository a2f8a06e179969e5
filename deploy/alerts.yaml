# Prometheus alert rules for kvfold. docs/operations.md describes the metrics.
groups:
  - name: kvfold
    rules:
      - alert: KvfoldNoHealthyPod
        expr: sum by (instance) (kvfold_pod_healthy * (1 - kvfold_pod_cordoned)) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has only unhealthy or cordoned pods. See GET /kv/v1/pods."

      - alert: KvfoldPodDown
        expr: kvfold_pod_healthy == 0 and kvfold_pod_cordoned == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Pod {{ $labels.pod }} gets no traffic."

      - alert: KvfoldPodLeftCordoned
        expr: kvfold_pod_cordoned == 1
        for: 2h
        labels: {severity: info}
        annotations:
          summary: "Pod {{ $labels.pod }} is still cordoned. Run kvfold uncordon when it is ready."

      - alert: KvfoldPodFailing
        expr: increase(kvfold_pod_ejections_total[10m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "Pod {{ $labels.pod }} keeps being ejected. kvfold_pod_failures_total says how it fails."

      - alert: KvfoldPodStalled
        expr: increase(kvfold_pod_failures_total{kind="stalled"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Pod {{ $labels.pod }} has taken requests and given no token."

      - alert: KvfoldNoEvents
        expr: |
          (kvfold_pod_subscribed == 0 and kvfold_pod_healthy == 1)
          or kvfold_pod_history{state="silent"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No KV events come from pod {{ $labels.pod }}, so it has no hits. Run kvfold doctor."

      - alert: KvfoldEventsLost
        expr: increase(kvfold_pod_gaps_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Pod {{ $labels.pod }} keeps losing batches. Run kvfold doctor on its replay socket."

      - alert: KvfoldStaleIndex
        expr: |
          sum by (model) (rate(kvfold_predicted_tokens_total{reported="true"}[10m]))
          - sum by (model) (rate(kvfold_delivered_tokens_total{reported="true"}[10m]))
          > 0.1 * sum by (model) (rate(kvfold_prompt_tokens_total{reported="true"}[10m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Engines of {{ $labels.model }} deliver less than kvfold predicts. Run kvfold doctor."

      - alert: KvfoldHitsGivenUp
        expr: |
          sum by (model) (rate(kvfold_available_tokens_total[10m]))
          - sum by (model) (rate(kvfold_predicted_tokens_total[10m]))
          > 0.25 * sum by (model) (rate(kvfold_prompt_tokens_total[10m]))
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Hits on {{ $labels.model }} are given up for load. It may need more pods."

      - alert: KvfoldPromptsUntokenized
        expr: |
          sum by (instance) (rate(kvfold_unrendered_total{reason!="previous_response"}[10m]))
          > 0.1 * sum by (instance) (rate(kvfold_requests_total[10m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot tokenize many requests. Check --tokenizer."

      - alert: KvfoldRequestsFailing
        expr: |
          sum by (instance) (rate(kvfold_requests_total{status=~"5..|429"}[5m]))
          > 0.05 * sum by (instance) (rate(kvfold_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the requests to {{ $labels.instance }} fail or are turned away."

      - alert: KvfoldRecordingLost
        expr: kvfold_recording_up == 0 or increase(kvfold_recording_losses_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The recording of {{ $labels.instance }} loses records. Its disk is full or slow."

      - alert: KvfoldSnapshotFailing
        expr: kvfold_snapshot_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write its snapshot. GET /kv/v1/status says why."

      - alert: KvfoldReloadFailed
        expr: kvfold_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs on its old settings. GET /kv/v1/status says why."

      - alert: KvfoldTierDown
        expr: kvfold_pod_tier_subscribed == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The cache tier of pod {{ $labels.pod }} does not answer."

      - alert: KvfoldDisconnected
        expr: kvfold_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} goes on without {{ $labels.part }}. GET /kv/v1/status says why."
