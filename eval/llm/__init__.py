"""The LLM model against measurements of real servers."""
