# The models that llamaserve offers. Listing one downloads nothing; that happens on first use.
# `llamaserve catalog --edit` opens your own copy of this file, which an upgrade leaves alone.
# Edits take effect while the server runs. The keys are in docs/reference/catalog.md.
version: 1
default: smollm2-360m

defaults:
  idle_unload: 15m

# Each model's sampling is what its maker advises. A request's own settings win.
models:
  smollm2-360m:
    hf: HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0
    description: A quick first try, which runs anywhere
    sampling: {temperature: 0.2, top_p: 0.9, min_p: 0}
  smolvlm-256m:
    hf: HuggingFaceTB/SmolVLM-256M-Instruct
    description: A first try of pictures
    sampling: {temperature: 0}

  # For a small GPU. `llamaserve search` says which suit this machine.
  qwen3.5-4b:
    hf: unsloth/Qwen3.5-4B-MTP-GGUF:Q4_K_M
    description: Chat, tools and pictures on a small GPU
    thinking: on
    sampling: {temperature: 1.0, top_p: 0.95, top_k: 20, min_p: 0, presence_penalty: 1.5}
  llama-3.2-1b:
    hf: bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M
    description: Chat on a slow machine
    sampling: {temperature: 0.6, top_p: 0.9, top_k: 0, min_p: 0}
  llama-3.2-3b:
    hf: bartowski/Llama-3.2-3B-Instruct-GGUF:Q4_K_M
    description: Chat without thinking first
    sampling: {temperature: 0.6, top_p: 0.9, top_k: 0, min_p: 0}
  gemma-4-e2b:
    hf: ggml-org/gemma-4-E2B-it-GGUF
    description: Chat and pictures, quick on a CPU
    thinking: on
    sampling: {temperature: 1.0, top_p: 0.95, top_k: 64, min_p: 0}
  # This one is converted from 6 GB of safetensors, which takes some minutes once.
  smollm3-3b:
    hf: HuggingFaceTB/SmolLM3-3B:Q4_K_M
    description: Chat, thinking and tools on a CPU
    sampling: {temperature: 0.6, top_p: 0.95, min_p: 0}

  # Mixtures of experts. A token uses few of their weights, so they are quick with the experts in RAM.
  gpt-oss-20b:
    hf: ggml-org/gpt-oss-20b-GGUF
    description: Chat, reasoning and code
    sampling: {temperature: 1.0, top_p: 1.0, top_k: 0, min_p: 0}
  qwen3-coder-30b:
    hf: unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF:Q4_K_M
    description: Code, and coding agents
    sampling: {temperature: 0.7, top_p: 0.8, top_k: 20, min_p: 0, repeat_penalty: 1.05}

  # For /v1/embeddings and /v1/rerank.
  all-minilm:
    hf: sentence-transformers/all-MiniLM-L6-v2
    description: Embeddings of short English texts
  multilingual-minilm:
    hf: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
    description: Embeddings of short texts in many languages
  qwen3-embedding-0.6b:
    hf: Qwen/Qwen3-Embedding-0.6B-GGUF:Q8_0
    description: Embeddings of long texts and code, in many languages
    prefixes: {query: "Instruct: Given a web search query, retrieve relevant passages that answer the query\nQuery:"}
  ms-marco-minilm:
    hf: cross-encoder/ms-marco-MiniLM-L6-v2
    description: Reranks English search results
