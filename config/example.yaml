# kvfold serve --config example.yaml
host: 127.0.0.1
port: 8080
# state_dir: /var/lib/kvfold

pods:
  # vLLM 0.31 and later report their model and event endpoints.
  - http://127.0.0.1:8001

  # Earlier releases need the endpoints spelled out.
  - name: older
    url: http://127.0.0.1:8002
    events: tcp://127.0.0.1:5567
    replay: tcp://127.0.0.1:5568

  # A pod names its own cache tier. One that is on another host must be named here.
  - url: http://127.0.0.1:8003
    tier: tcp://127.0.0.1:5600
    tier_replay: tcp://127.0.0.1:5601

  # Without a url, a pod is indexed and scored but gets no traffic.
  # Before 0.22, events do not say what kind a group is, so declare it.
  - name: watched
    model: mistral
    events: tcp://127.0.0.1:5577
    groups:
      - {group_idx: 0, kind: sliding_window, sliding_window: 4096}

models:
  smol:
    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct

# Set a weight only to overrule what a cache tier measures.
# medium_weights: {GPU: 1.0, CPU: 0.8, STORAGE: 0.3, UNKNOWN: 0.3}
