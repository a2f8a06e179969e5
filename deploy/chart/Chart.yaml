apiVersion: v2
name: kvfold
description: A KV-event indexer and prefix-aware router for vLLM
version: 0.1.0
appVersion: 0.1.0
