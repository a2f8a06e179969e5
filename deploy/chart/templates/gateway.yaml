{{- $name := include "kvfold.name" . }}
{{- $labels := include "kvfold.labels" . }}
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ $name }}, labels: {{ $labels }}}
data:
  kvfold.yaml: |
    {{- include "kvfold.settings" . | nindent 4 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: {{ $name }}, labels: {{ $labels }}}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  selector: {matchLabels: {{ $labels }}}
  template:
    metadata:
      labels: {{ $labels }}
      annotations: {checksum/settings: {{ include "kvfold.settings" . | sha256sum | quote }}}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      # The pause, a drain of HTTP, one of the picker, and the last snapshot.
      terminationGracePeriodSeconds: {{ add 20 (mul 2 (int (.Values.settings.drain_s | default 30))) }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {{ $labels }}}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: kvfold
          {{- include "kvfold.container" . | nindent 10 }}
          args: [serve, --config, /etc/kvfold/kvfold.yaml]
          env:
            - name: KVFOLD_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: {{ .Values.adminKey.existingSecret | default $name }}, key: admin-key}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports: [{name: http, containerPort: 8080}]
          # Taking a peer's snapshot may last two minutes.
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, failureThreshold: 90}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          # With no vLLM pod up it stays in the Service, to answer 503 and to say why.
          readinessProbe: {httpGet: {path: "/ready?needs_pod=false", port: http}, periodSeconds: 2, timeoutSeconds: 2}
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}  # while the Service lets go of it
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: settings, mountPath: /etc/kvfold, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
            {{- range $place, $secret := .Values.secrets }}
            - {name: secret-{{ $place }}, mountPath: /secrets/{{ $secret }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: settings, configMap: {name: {{ $name }}}}
        - {name: tmp, emptyDir: {}}
        {{- range $place, $secret := .Values.secrets }}
        - {name: secret-{{ $place }}, secret: {secretName: {{ quote $secret }}}}
        {{- end }}
  {{- if not .Values.state.persistent }}
        - {name: state, emptyDir: {}}
  {{- else }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ .Values.state.size }}}}
        {{- with .Values.state.storageClassName }}
        storageClassName: {{ . }}
        {{- end }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata: {name: {{ $name }}, labels: {{ $labels }}}
spec:
  selector: {{ $labels }}
  ports:
    - {name: http, port: 8080, targetPort: http}
    {{- if and .Values.picker.enabled .Values.settings.picker_tls_cert }}
    - {name: tls-picker, port: 9002}
    {{- else if .Values.picker.enabled }}
    - {name: grpc-picker, port: 9002, appProtocol: kubernetes.io/h2c}
    {{- end }}
    {{- if .Values.eventsListen.enabled }}
    - {name: events, port: 5557}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: {{ $name }}, labels: {{ $labels }}}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {matchLabels: {{ $labels }}}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {name: {{ $name }}, labels: {{ $labels }}}
spec:
  selector: {matchLabels: {{ $labels }}}
  endpoints:
    - {port: http, honorLabels: true}  # or kvfold's label `pod` would be renamed
{{- end }}
