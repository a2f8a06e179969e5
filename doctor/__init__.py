"""`kvfold doctor` probes a pod, and says what prevents cache hits there."""
