models:
  m0:
    path: qwén.gguf
    context: 8k
  m1:
    path: qwén.gguf
    context: 8K
  m2:
    path: qwén.gguf
    context: "8192"
  m3:
    path: qwén.gguf
    context: 8,192
  m4:
    path: qwén.gguf
    context: 8_192
  m5:
    path: qwén.gguf
    context: 8 192
  m6:
    path: qwén.gguf
    context: 1e3
  m7:
    path: qwén.gguf
    context: 0.5k
  m8:
    path: qwén.gguf
    context: AUTO
  m9:
    path: qwén.gguf
    context: ~
  m10:
    path: qwén.gguf
    context: null
  m11:
    path: qwén.gguf
    context: ''
  m12:
    path: qwén.gguf
    context: 
  m13:
    path: qwén.gguf
    n_ctx: 4k
  m14:
    path: qwén.gguf
    n_ctx: 0
  m15:
    path: qwén.gguf
    gpu_layers: 1
  m16:
    path: qwén.gguf
    gpu_layers: ALL
  m17:
    path: qwén.gguf
    gpu_layers: max
  m18:
    path: qwén.gguf
    gpu_layers: -1
  m19:
    path: qwén.gguf
    gpu_layers: auto
  m20:
    path: qwén.gguf
    n_gpu_layers: -1
  m21:
    path: qwén.gguf
    n_gpu_layers: 0
  m22:
    path: qwén.gguf
    gpu_memory: 6 gib
  m23:
    path: qwén.gguf
    gpu_memory: 6G
  m24:
    path: qwén.gguf
    gpu_memory: 6GB
  m25:
    path: qwén.gguf
    gpu_memory: 1.5Gi
  m26:
    path: qwén.gguf
    gpu_memory: 500MB
  m27:
    path: qwén.gguf
    gpu_memory: 6442450944
  m28:
    path: qwén.gguf
    gpu_memory: auto
  m29:
    path: qwén.gguf
    idle_unload: 90
  m30:
    path: qwén.gguf
    idle_unload: 90s
  m31:
    path: qwén.gguf
    idle_unload: 10 min
  m32:
    path: qwén.gguf
    idle_unload: 1h30m
  m33:
    path: qwén.gguf
    idle_unload: 2 days
  m34:
    path: qwén.gguf
    idle_unload: 500ms
  m35:
    path: qwén.gguf
    idle_unload: never
  m36:
    path: qwén.gguf
    idle_unload: off
  m37:
    path: qwén.gguf
    idle_unload: -1
  m38:
    path: qwén.gguf
    max_tokens: 1k
  m39:
    path: qwén.gguf
    max_tokens: -1
  m40:
    path: qwén.gguf
    max_tokens: none
  m41:
    path: qwén.gguf
    max_tokens: unlimited
  m42:
    path: qwén.gguf
    kv_cache: Q4_0
  m43:
    path: qwén.gguf
    kv_cache: F16
  m44:
    path: qwén.gguf
    overflow: Trim
  m45:
    path: qwén.gguf
    loop_guard: off
  m46:
    path: qwén.gguf
    loop_guard: No
  m47:
    path: qwén.gguf
    loop_guard: FALSE
  m48:
    path: qwén.gguf
    loop_guard: 0
  m49:
    path: qwén.gguf
    loop_guard: yes
  m50:
    path: qwén.gguf
    loop_guard: On
  m51:
    path: qwén.gguf
    speculation: off
  m52:
    path: qwén.gguf
    speculation: False
  m53:
    path: qwén.gguf
    speculation: no
  m54:
    path: qwén.gguf
    speculation: true
  m55:
    path: qwén.gguf
    speculation: on
  m56:
    path: qwén.gguf
    speculation: yes
  m57:
    path: qwén.gguf
    template: plain
  m58:
    path: qwén.gguf
    template: ChatML
  m59:
    path: qwén.gguf
    template: llama2
  m60:
    path: qwén.gguf
    template: llama3
  m61:
    path: qwén.gguf
    template: mistral
  m62:
    path: qwén.gguf
    template: gemma
  m63:
    path: qwén.gguf
    template: alpaca
  m64:
    path: qwén.gguf
    template: vicuna
  m65:
    path: qwén.gguf
    template: ./own.jinja
  m66:
    path: qwén.gguf
    rope: {scaling: YaRN, factor: 2}
  m67:
    path: qwén.gguf
    rope: {scaling: off}
  m68:
    path: qwén.gguf
    rope: {scaling: linear, factor: 2.0, base: 1_000_000}
  m69:
    path: qwén.gguf
    rope: 
  m70:
    path: qwén.gguf
    rope.base: 1e6
  m71:
    path: qwén.gguf
    rope_freq_base: 5e5
  m72:
    path: qwén.gguf
    rope_freq_base: 0.0
  m73:
    path: qwén.gguf
    rope_freq_scale: 0.25
  m74:
    path: qwén.gguf
    rope_freq_scale: 0
  m75:
    path: qwén.gguf
    stop: "###"
  m76:
    path: qwén.gguf
    stop: [no, 007, 1e6, ~, ' A ']
  m77:
    path: qwén.gguf
    stop: 
      - a
      -
  m78:
    path: qwén.gguf
    stop: !!str 12
  m79:
    path: qwén.gguf
    stop: |
      line
  m80:
    path: qwén.gguf
    stop: []
  m81:
    path: qwén.gguf
    stop: 'null'
  m82:
    path: qwén.gguf
    aliases: lone-alias
  m83:
    path: ~/qwén.gguf
  m84:
    path: $MODELS/qwén.gguf
  m85:
    path: ${MODELS}/qwén.gguf
  m86:
    path: .\qwén.gguf
  m87:
    path: 'qwén.gguf'
  m88:
    path: "qw\xe9n.gguf"
  m89:
    hf: o/m
  m90:
    hf: o/m:q4_k_m
  m91:
    hf: 'o/m: Q8_0'
  m92:
    hf: o/m:latest
  m93:
    hf: o/m@v1:m.gguf
  m94:
    hf: hf.co/o/m
  m95:
    hf: hf://o/m
  m96:
    hf: https://huggingface.co/o/m/blob/main/a%20b.gguf
  m97:
    hf: https://huggingface.co/o/m/tree/main/Q8_0
  m98:
    hf: https://huggingface.co/o/m?show_file_info=m.gguf
  m99:
    path: qwén.gguf
    hf:
    context: 8k
    n_ctx: 8192
