# Mes modèles
default: qwen
models:
  small: {hf: "o/m:Q4_K_M"}
  qwen:
    path: ./qwén.gguf
    context: 8192
    stop:
      - "###"
      - >-
        two
        words
