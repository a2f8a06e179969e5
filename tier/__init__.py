"""The cache tier that a node's pods share. Only `kvfold.tier.vllm` needs torch and vLLM."""
