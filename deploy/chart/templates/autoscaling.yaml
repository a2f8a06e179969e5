{{- if .Values.autoscaling.enabled }}
{{- $name := include "kvfold.name" . }}
{{- $watched := .Values.pods.namespace | default .Release.Namespace }}
{{- $own := printf "namespace=%q,service=%q" .Release.Namespace $name }}
{{- with .Values.autoscaling }}
{{- $model := required "autoscaling.model is needed" .model | toString }}
{{- if lt (int .minReplicas) 1 }}
{{- fail "autoscaling.minReplicas must be at least 1, as a model with no pod has no backlog" }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: {{ $name }}, namespace: {{ quote $watched }}, labels: {{ include "kvfold.labels" $ }}}
spec:
  scaleTargetRef: {kind: {{ .kind }}, name: {{ required "autoscaling.name is needed" .name | quote }}}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:  # a pod is slow to start, and takes its cache with it
        scaleUp:
          policies: [{type: Pods, value: 2, periodSeconds: 120}]
        scaleDown:
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling.prometheus is needed" .prometheus | quote }}
        query: {{ printf "sum(avg_over_time(kvfold_backlog_seconds{%s,model=%q}[1m]))" $own $model | quote }}
        threshold: {{ quote .backlogSeconds }}
        ignoreNullValues: "false"  # or pods would be removed while the gateways are not scraped
{{- end }}
{{- end }}
