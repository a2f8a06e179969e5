image:
  repository: kvfold  # build it from deploy/Dockerfile
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 2

# The vLLM pods.
pods:
  selector: app=vllm
  namespace: ""  # the release's
  port: 8000

# Any other keys of kvfold's settings file.
settings: {}
# As in a container: for HF_TOKEN, OTEL_*, KVFOLD_POD_API_KEY, or a KVFOLD_VALKEY with a password.
env: []
# Secrets to mount at /secrets/NAME: for tenants' key files, and for certificates.
secrets: []

adminKey:
  existingSecret: ""  # with the key `admin-key`; if empty, the chart makes one

picker:
  enabled: false  # for Envoy, on port 9002
eventsListen:
  enabled: false  # for pods that connect to kvfold, on port 5557; only with one replica

# Snapshots of the index, and cordons. Without a claim they outlive a container, but not its pod.
state:
  persistent: false
  size: 2Gi
  storageClassName: ""

resources:
  requests: {cpu: "2", memory: 1Gi}
nodeSelector: {}
tolerations: []

serviceMonitor:
  enabled: false

# A KEDA ScaledObject that scales one model's vLLM pods by kvfold_backlog_seconds.
autoscaling:
  enabled: false
  kind: Deployment
  name: ""  # of that Deployment
  model: ""  # the base model that it serves
  prometheus: ""  # the URL of one that scrapes the gateways, as through serviceMonitor
  backlogSeconds: 2  # to aim for, for each pod
  minReplicas: 1
  maxReplicas: 8

# It shares a folder of the node with the engines, which the restricted Pod Security level forbids.
# The gateways learn it from the pods that use it. docs/kubernetes.md has those pods' settings.
tier:
  enabled: false
  size: 8Gi
  memory: 10Gi  # the pool, and room for its catalogue
  hostPath: /run/kvfold
  runAsUser: 0  # that owns the folder; the engines must run as the same
  nodeSelector: {}
  tolerations: []
  disk:
    hostPath: ""  # a folder on each node's drive, which turns the disk level on
    size: ""  # such as 500Gi
    writesPerDay: ""  # three times the size
  # Pulls between nodes. The image needs --build-arg PULL=1, and docs/pulls.md has the risks.
  pull:
    enabled: false
    peers: []  # the networks of the cluster's pods, such as 10.244.0.0/16
    existingSecret: ""  # with the key `key`; if empty, the chart makes one
    ingressFrom: []  # who may reach the events and metrics, as a NetworkPolicy's `from`; all if empty
    env: [{name: MC_FORCE_TCP, value: "1"}]  # Mooncake's variables
