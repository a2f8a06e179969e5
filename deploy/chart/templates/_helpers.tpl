{{- define "kvfold.name" -}}
{{- $name := contains "kvfold" .Release.Name | ternary .Release.Name (printf "%s-kvfold" .Release.Name) }}
{{- $name | trunc 45 | trimSuffix "-" }}
{{- end }}

{{- define "kvfold.labels" -}}
{app.kubernetes.io/name: kvfold, app.kubernetes.io/instance: {{ quote .Release.Name }}}
{{- end }}

{{- define "kvfold.container" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "kvfold.settings" -}}
{{- $own := dict "host" "0.0.0.0" "port" 8080 "state_dir" "/state/index" "log_format" "json" }}
{{- $_ := set $own "k8s_selector" (required "pods.selector is needed" .Values.pods.selector) }}
{{- $_ = set $own "k8s_namespace" (.Values.pods.namespace | default .Release.Namespace) }}
{{- $_ = set $own "k8s_port" .Values.pods.port }}
{{- $_ = set $own "peer" (printf "http://%s:8080" (include "kvfold.name" .)) }}
{{- if .Values.picker.enabled }}
{{- $_ = set $own "picker_port" 9002 }}
{{- end }}
{{- if .Values.eventsListen.enabled }}
{{- if gt (int .Values.replicas) 1 }}
{{- fail "eventsListen needs replicas=1, as a pod connects to only one" }}
{{- end }}
{{- $_ = set $own "events_listen" "tcp://*:5557" }}
{{- end }}
{{- mergeOverwrite $own .Values.settings | toYaml }}
{{- end }}
