# The models that llamaserve offers. Listing one downloads nothing; that happens on first use.
# `llamaserve catalog --edit` opens your own copy of this file, which an upgrade leaves alone.
# Edits take effect while the server runs. The keys are in docs/reference/catalog.md.
version: 1
default: smollm2-360m

defaults:
  idle_unload: 15m

# Each model's sampling is what its maker advises. A request's own settings win.
models:
  # A quick first download that runs anywhere.
  smollm2-360m:
    hf: HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0
    sampling: {temperature: 0.2, top_p: 0.9, min_p: 0}

  # A small one that sees pictures. qwen3.5-4b and gemma-4-e2b see too.
  smolvlm-256m:
    hf: HuggingFaceTB/SmolVLM-256M-Instruct
    sampling: {temperature: 0}

  # For a small GPU. Start with the first.
  qwen3.5-4b:
    hf: unsloth/Qwen3.5-4B-GGUF:Q4_K_M
    thinking: on
    sampling: {temperature: 1.0, top_p: 0.95, top_k: 20, min_p: 0, presence_penalty: 1.5}
  llama-3.2-1b:
    hf: bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M
    sampling: {temperature: 0.6, top_p: 0.9, top_k: 0, min_p: 0}
  llama-3.2-3b:
    hf: bartowski/Llama-3.2-3B-Instruct-GGUF:Q4_K_M
    sampling: {temperature: 0.6, top_p: 0.9, top_k: 0, min_p: 0}
  gemma-4-e2b:
    hf: ggml-org/gemma-4-E2B-it-GGUF
    thinking: on
    sampling: {temperature: 1.0, top_p: 0.95, top_k: 64, min_p: 0}
  # This one is converted from 6 GB of safetensors, which takes some minutes once.
  smollm3-3b:
    hf: HuggingFaceTB/SmolLM3-3B:Q4_K_M
    sampling: {temperature: 0.6, top_p: 0.95, min_p: 0}
  gpt-oss-20b:
    hf: ggml-org/gpt-oss-20b-GGUF
    sampling: {temperature: 1.0, top_p: 1.0, top_k: 0, min_p: 0}

  # For /v1/embeddings and /v1/rerank.
  all-minilm:
    hf: sentence-transformers/all-MiniLM-L6-v2
  multilingual-minilm:
    hf: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
  ms-marco-minilm:
    hf: cross-encoder/ms-marco-MiniLM-L6-v2
