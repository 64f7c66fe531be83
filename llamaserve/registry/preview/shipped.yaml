# The sizes in bytes and the shapes of the shipped catalog's models, for the fields of `RemoteModel`.
# They are apart from models.yaml, so that a user's copy of that file has them too, whichever release it is from.

# These are converted. Their figures are those of the downloaded files and of their conversions.
HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0:
  quant: Q8_0
  parameters: 361821120
  safetensors: 725784210
  weights: 386404736
  shape: {architecture: llama, is_tied: true, block_count: 32, context_length: 8192, embedding_length: 960,
          vocab_size: 49152, feed_forward_length: 2560, head_count: 15, head_count_kv: 5}
HuggingFaceTB/SmolVLM-256M-Instruct:
  quant: Q8_0
  parameters: 162974016
  safetensors: 516613891
  weights: 175053312
  projector: 190030304
  shape: {architecture: llama, block_count: 30, context_length: 8192, embedding_length: 576, vocab_size: 49280,
          feed_forward_length: 1536, head_count: 9, head_count_kv: 3}
HuggingFaceTB/SmolLM3-3B:Q4_K_M:
  quant: Q4_K_M
  parameters: 3075098624
  safetensors: 6167528782
  weights: 1915305472
  shape: {architecture: smollm3, is_tied: true, block_count: 36, context_length: 65536, embedding_length: 2048,
          vocab_size: 128256, feed_forward_length: 11008, head_count: 16, head_count_kv: 4}
sentence-transformers/all-MiniLM-L6-v2:
  quant: F16
  parameters: 22565376
  safetensors: 91336240
  weights: 46223360
  shape: &minilm {architecture: bert, kind: embedding, is_encoder: true, block_count: 6, context_length: 512,
                  embedding_length: 384, vocab_size: 30522, feed_forward_length: 1536, head_count: 12}
sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2:
  quant: F16
  parameters: 117505920
  safetensors: 479724830
  weights: 242360096
  shape: {<<: *minilm, block_count: 12, vocab_size: 250037}
cross-encoder/ms-marco-MiniLM-L6-v2:
  quant: F16
  parameters: 22713601
  safetensors: 91584118
  weights: 46816544
  shape: {<<: *minilm, kind: rerank}

# These files were not downloaded. Their sizes are those that other projects have recorded with the files' checksums.
unsloth/Qwen3.5-4B-GGUF:Q4_K_M:
  quant: Q4_K_M
  parameters: 4205751296
  weights: 2740937888
  projector: 672423616
  shape: &qwen {architecture: qwen35, is_tied: true, block_count: 32, context_length: 262144, embedding_length: 2560,
                vocab_size: 248320, feed_forward_length: 9216, head_count: 16, head_count_kv: 4, key_length: 256,
                full_attention_interval: 4, ssm_conv_kernel: 4, ssm_inner_size: 4096, ssm_state_size: 128,
                ssm_group_count: 16}
unsloth/Qwen3.5-4B-MTP-GGUF:Q4_K_M:
  quant: Q4_K_M
  parameters: 4326350848
  weights: 2834975040
  projector: 672423616
  shape: {<<: *qwen, block_count: 33, nextn_predict_layers: 1}
bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M:
  quant: Q4_K_M
  parameters: 1235814432
  weights: 807694464
  shape: &llama {architecture: llama, is_tied: true, block_count: 16, context_length: 131072, embedding_length: 2048,
                 vocab_size: 128256, feed_forward_length: 8192, head_count: 32, head_count_kv: 8}
bartowski/Llama-3.2-3B-Instruct-GGUF:Q4_K_M:
  quant: Q4_K_M
  parameters: 3212749888
  weights: 2019377696
  shape: {<<: *llama, block_count: 28, embedding_length: 3072, head_count: 24}
ggml-org/gemma-4-E2B-it-GGUF:
  quant: Q4_0
  parameters: 4647450147
  weights: 2841481184
  projector: 557368064
  head: 97817696
  shape: {architecture: gemma4, is_tied: true, block_count: 35, context_length: 131072, embedding_length: 1536,
          vocab_size: 262144, feed_forward_length: 12288, head_count: 8, head_count_kv: 1, key_length: 512,
          key_length_swa: 256, sliding_window: 512, sliding_window_pattern: 5, shared_kv_layers: 20,
          embedding_length_per_layer_input: 256}
ggml-org/gpt-oss-20b-GGUF:
  quant: MXFP4
  parameters: 20914757184
  weights: 12109566624
  shape: {architecture: gpt-oss, block_count: 24, context_length: 131072, embedding_length: 2880, vocab_size: 201088,
          head_count: 64, head_count_kv: 8, key_length: 64, sliding_window: 128, expert_count: 32,
          expert_used_count: 4, expert_feed_forward_length: 2880}
unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF:Q4_K_M:
  quant: Q4_K_M
  parameters: 30532122624
  weights: 18556689568
  shape: {architecture: qwen3moe, block_count: 48, context_length: 262144, embedding_length: 2048, vocab_size: 151936,
          head_count: 32, head_count_kv: 4, key_length: 128, expert_count: 128, expert_used_count: 8,
          expert_feed_forward_length: 768}
Qwen/Qwen3-Embedding-0.6B-GGUF:Q8_0:
  quant: Q8_0
  parameters: 595776512
  weights: 639150592
  shape: {architecture: qwen3, kind: embedding, is_tied: true, block_count: 28, context_length: 32768,
          embedding_length: 1024, vocab_size: 151669, feed_forward_length: 3072, head_count: 16, head_count_kv: 8,
          key_length: 128}
