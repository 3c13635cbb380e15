"""The discipline "llm": replicas of a language model that batch requests as vLLM does."""
