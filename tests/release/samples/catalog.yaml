# Version 1, with each form that the docs have shown.
version: 1
default: other-name
defaults: {idle_unload: 10m, sampling: {top_k: 20}}
folders: [found]
x-long: &long {context: 32k, kv_cache: q8_0}
models:
  every-key:
    path: ./qwén.gguf
    aliases: [other-name, team/all]
    projector: none
    image_tokens: 1k
    adapters:
      - ./style.gguf
      - {path: ./pirate-lora, scale: 0.8}
    system: You are terse.
    thinking: low
    template_vars: {language: French, enable_thinking: false}
    pooling: last
    prefixes: {query: "query: ", document: "passage: "}
    truncate: true
    context: "8192"
    parallel: 2
    overflow: trim
    rope: {scaling: yarn, factor: 4, original_context: 32768, base: 1e6}
    gpu_layers: ALL
    gpu_memory: 6GiB
    kv_cache: q4_0
    max_tokens: 300
    template: chatml
    stop: "###"
    loop_guard: Off
    sampling: {temperature: 0.7, mirostat: 2, dry_sequence_breakers: [a, "\n"]}
    speculation: always
    draft: anchored
    rpc: ["127.0.0.1:9"]
    idle_unload: 1h30m
  anchored: {<<: *long, hf: "o/m:q4_k_m", idle_unload: never}
  other-programs:
    path: $MODELS/m.gguf
    n_ctx: 8,192
    n_gpu_layers: -1
    rope_freq_base: 0
    rope_freq_scale: 0.25
    mmproj: eyes.gguf
    lora: style.gguf
  as-typed:
    path: ~/m.gguf
    aliases: a, b
    context: 8.192
    gpu_memory: 1,5 GiB
    stop: [[INST], '\nUser:']
    max_tokens:
    sampling:
      temperature: 0,7
