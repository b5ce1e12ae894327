"""From a loaded model to answers: scheduling, the KV cache, sampling, speculation, ranks, and `LLM`."""
