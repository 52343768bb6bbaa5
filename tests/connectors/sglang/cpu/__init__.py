"""Real SGLang on a CPU. These modules run in its environment."""
