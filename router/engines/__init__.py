"""What vLLM and SGLang say over HTTP."""
