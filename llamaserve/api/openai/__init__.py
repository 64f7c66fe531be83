"""OpenAI's chat, completions, models, embeddings, and rerank beside them."""
