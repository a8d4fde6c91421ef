collect_ignore = ["engine"]  # it needs vLLM's own environment, in which `make test-vllm` names it
