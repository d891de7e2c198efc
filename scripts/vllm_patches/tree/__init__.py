"""The series as commits in `vllm/`: there and back, and onto a new release."""
