{{- if .Values.tier.enabled }}
{{- $name := include "kvfold.name" . }}
{{- $labels := dict "app.kubernetes.io/name" "kvfold-tier" "app.kubernetes.io/instance" .Release.Name | toJson }}
{{- $disk := .Values.tier.disk }}
{{- $pull := .Values.tier.pull }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: {{ $name }}-tier, labels: {{ $labels }}}
spec:
  selector: {matchLabels: {{ $labels }}}
  template:
    metadata: {labels: {{ $labels }}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.tier.nodeSelector }}
      tolerations: {{ toJson .Values.tier.tolerations }}
      securityContext:
        runAsUser: {{ int .Values.tier.runAsUser }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tier
          {{- include "kvfold.container" . | nindent 10 }}
          args:
            - tier
            - --size={{ .Values.tier.size }}
            - --events=tcp://*:5600
            - --replay=tcp://*:5601
            - --metrics=0.0.0.0:5602
            {{- if $disk.hostPath }}
            - --disk=/disk
            - --disk-size={{ required "tier.disk.size is needed" $disk.size }}
            {{- with $disk.writesPerDay }}
            - --disk-writes-per-day={{ . }}
            {{- end }}
            {{- end }}
            {{- if $pull.enabled }}
            - --pull-listen=$(POD_IP):5603
            - --pull-peers={{ required "tier.pull.peers is needed" (join "," $pull.peers) }}
            - --pull-key-file=/pull/key
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- range $pull.env }}
            - {{ toJson . }}
            {{- end }}
            {{- end }}
          ports:
            - {name: events, containerPort: 5600, hostPort: 5600}
            - {name: replay, containerPort: 5601, hostPort: 5601}
            - {name: metrics, containerPort: 5602}
            {{- if $pull.enabled }}
            - {name: pull, containerPort: 5603}
            {{- end }}
          readinessProbe: {httpGet: {path: /metrics, port: metrics}}
          resources:
            requests: {cpu: "1", memory: {{ .Values.tier.memory }}}
            limits: {memory: {{ .Values.tier.memory }}}
          volumeMounts:
            - {name: sockets, mountPath: /run/kvfold}
            {{- if $disk.hostPath }}
            - {name: disk, mountPath: /disk}
            {{- end }}
            {{- if $pull.enabled }}
            - {name: pull, mountPath: /pull, readOnly: true}
            {{- end }}
      volumes:
        - {name: sockets, hostPath: {path: {{ .Values.tier.hostPath }}, type: DirectoryOrCreate}}
        {{- with $disk.hostPath }}
        - {name: disk, hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}}
        {{- end }}
        {{- if $pull.enabled }}
        - {name: pull, secret: {secretName: {{ $pull.existingSecret | default (printf "%s-pull" $name) }}}}
        {{- end }}
{{- if $pull.enabled }}
---
# Mooncake's ports take no key, so only this release's tiers may reach them. A policy does not
# apply to a pod on the host's network, which is why the tier has an address of its own.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ $name }}-tier, labels: {{ $labels }}}
spec:
  podSelector: {matchLabels: {{ $labels }}}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{podSelector: {matchLabels: {{ $labels }}}}]
    - ports: [{port: 5600}, {port: 5601}, {port: 5602}]
      {{- with $pull.ingressFrom }}
      from: {{ toJson . }}
      {{- end }}
  egress:
    - to: [{podSelector: {matchLabels: {{ $labels }}}}]
{{- if not $pull.existingSecret }}
{{- $before := lookup "v1" "Secret" .Release.Namespace (printf "%s-pull" $name) }}
---
apiVersion: v1
kind: Secret
metadata: {name: {{ $name }}-pull, labels: {{ $labels }}}
data:
  key: {{ dig "data" "key" (randAlphaNum 64 | b64enc) $before | quote }}
{{- end }}
{{- end }}
{{- end }}
