version: 1
default: other-name
defaults: {idle_unload: 600, sampling: {top_k: 20}}
folders: [found, not-there]
models:
  all:
    path: qwén.gguf
    aliases: [other-name, team/all]
    context: 8192
    parallel: 2
    overflow: trim
    rope: {scaling: yarn, factor: 4, original_context: 2048, base: 1000000}
    gpu_layers: 0
    gpu_memory: 6GiB
    kv_cache: q8_0
    max_tokens: 300
    template: own.jinja
    stop: [END]
    loop_guard: false
    speculation: "off"
    rpc: ["127.0.0.1:9", "[::1]:9"]
    sampling: {
      temperature: 0.7, top_p: 0.9, min_p: 0.1, typical_p: 0.8, top_n_sigma: 2, presence_penalty: 0.1,
      frequency_penalty: 0.2, repeat_penalty: 1.1, repeat_last_n: -1, dry_multiplier: 0.8, dry_base: 2,
      dry_allowed_length: 3, dry_penalty_last_n: 99, dry_sequence_breakers: [a, "\n"], xtc_probability: 0.5,
      xtc_threshold: 0.2, dynatemp_range: 0.3, dynatemp_exponent: 2, mirostat: 2, mirostat_tau: 4, mirostat_eta: 0.2}
