{{- $name := include "kvfold.name" . }}
{{- $labels := include "kvfold.labels" . }}
{{- $watched := .Values.pods.namespace | default .Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, labels: {{ $labels }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}, namespace: {{ quote $watched }}, labels: {{ $labels }}}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}, namespace: {{ quote $watched }}, labels: {{ $labels }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
{{- if not .Values.adminKey.existingSecret }}
{{- $before := lookup "v1" "Secret" .Release.Namespace $name }}
---
apiVersion: v1
kind: Secret
metadata: {name: {{ $name }}, labels: {{ $labels }}}
data:
  admin-key: {{ dig "data" "admin-key" (randAlphaNum 40 | b64enc) $before | quote }}
{{- end }}
