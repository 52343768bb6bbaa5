"""The connector in `vllm serve`, and under the label."""
