"""What runs in vLLM's own environment, to give the tests a real engine on a CPU."""
