{{- if .Values.tier.enabled }}
{{- $labels := dict "app.kubernetes.io/name" "kvfold-tier" "app.kubernetes.io/instance" .Release.Name | toJson }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: {{ include "kvfold.name" . }}-tier, labels: {{ $labels }}}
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
          ports:
            - {name: events, containerPort: 5600, hostPort: 5600}
            - {name: replay, containerPort: 5601, hostPort: 5601}
            - {name: metrics, containerPort: 5602}
          readinessProbe: {httpGet: {path: /metrics, port: metrics}}
          resources:
            requests: {cpu: "1", memory: {{ .Values.tier.memory }}}
            limits: {memory: {{ .Values.tier.memory }}}
          volumeMounts: [{name: sockets, mountPath: /run/kvfold}]
      volumes:
        - {name: sockets, hostPath: {path: {{ .Values.tier.hostPath }}, type: DirectoryOrCreate}}
{{- end }}
