"""`kvfold doctor`: gathering evidence about a pod, and what it means."""
