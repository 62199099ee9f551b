"""A model that another server runs: llama.cpp, vLLM, SGLang, Ollama, or another Tokenloom."""
