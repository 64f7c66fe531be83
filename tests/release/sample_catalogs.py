"""Catalogs in every encoding and spelling that the release reads, as bytes by file name."""

PLAIN = """\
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
"""

EVERY_KEY = """\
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
      dry_allowed_length: 3, dry_penalty_last_n: 99, dry_sequence_breakers: [a, "\\n"], xtc_probability: 0.5,
      xtc_threshold: 0.2, dynatemp_range: 0.3, dynatemp_exponent: 2, mirostat: 2, mirostat_tau: 4, mirostat_eta: 0.2}
"""

VALUES = {
    "context": ["8k", "8K", '"8192"', "8,192", "8_192", "8 192", "1e3", "0.5k", "AUTO", "~", "null", "''", ""],
    "n_ctx": ["4k", "0"],
    "gpu_layers": ["1", "ALL", "max", "-1", "auto"],
    "n_gpu_layers": ["-1", "0"],
    "gpu_memory": ["6 gib", "6G", "6GB", "1.5Gi", "500MB", "6442450944", "auto"],
    "idle_unload": ["90", "90s", "10 min", "1h30m", "2 days", "500ms", "never", "off", "-1"],
    "max_tokens": ["1k", "-1", "none", "unlimited"],
    "kv_cache": ["Q4_0", "F16"],
    "overflow": ["Trim"],
    "loop_guard": ["off", "No", "FALSE", "0", "yes", "On"],
    "speculation": ["off", "False", "no", "true", "on", "yes"],
    "template": ["plain", "ChatML", "llama2", "llama3", "mistral", "gemma", "alpaca", "vicuna", "./own.jinja"],
    "rope": ["{scaling: YaRN, factor: 2}", "{scaling: off}", "{scaling: linear, factor: 2.0, base: 1_000_000}", ""],
    "rope.base": ["1e6"],
    "rope_freq_base": ["5e5", "0.0"],
    "rope_freq_scale": ["0.25", "0"],
    "stop": ['"###"', "[no, 007, 1e6, ~, ' A ']", "\n      - a\n      -", "!!str 12", "|\n      line", "[]", "'null'"],
    "aliases": ["lone-alias"],
}
PATHS = ["~/qwén.gguf", "$MODELS/qwén.gguf", "${MODELS}/qwén.gguf", ".\\qwén.gguf", "'qwén.gguf'", '"qw\\xe9n.gguf"']
REPOS = [
    *("o/m", "o/m:q4_k_m", "'o/m: Q8_0'", "o/m:latest", "o/m@v1:m.gguf", "hf.co/o/m", "hf://o/m"),
    *("https://huggingface.co/o/m/blob/main/a%20b.gguf", "https://huggingface.co/o/m/tree/main/Q8_0"),
    "https://huggingface.co/o/m?show_file_info=m.gguf",
]

ANCHORS = """\
x-long: &long {context: 16k}
common: &common {context: 4k, max_tokens: &most 7}
x-stops: &stops [a, b]
models:
  first-wins: &entry {<<: [*long, *common], path: qwén.gguf, stop: *stops}
  own-wins: {<<: *entry, max_tokens: 9}
  whole: *entry
  again: {path: qwén.gguf, max_tokens: &most 8}
  latest: {path: qwén.gguf, max_tokens: *most}
  1.10: &link0 {path: qwén.gguf, context: 1k}
""" + "".join(f"  link{n}: &link{n} {{<<: *link{n - 1}}}\n" for n in range(1, 20))


def sample_catalogs():
    entries = [f"path: qwén.gguf\n    {key}: {value}" for key, values in VALUES.items() for value in values]
    entries += [f"path: {path}" for path in PATHS] + [f"hf: {repo}" for repo in REPOS]
    entries += ["path: qwén.gguf\n    hf:\n    context: 8k\n    n_ctx: 8192"]
    texts = {
        "every-key": EVERY_KEY,
        "spellings": "models:\n" + "".join(f"  m{n}:\n    {entry}\n" for n, entry in enumerate(entries)),
        "anchors": ANCHORS,
        "crlf": PLAIN.replace("\n", "\r\n"),
        "cr": PLAIN.replace("\n", "\r"),
        "cr-crlf": PLAIN.replace("\n", "\r\r\n"),
        "next-line": PLAIN.replace("\n", "\x85"),
        "line-separator": PLAIN.replace("\n", "\u2028"),
        "two-boms": "\ufeff\ufeff" + PLAIN,
        "ctrl-z": PLAIN + "\x1a",
        "nul-padded": PLAIN + "\0" * 9,
        "fenced": f"```yaml\n{PLAIN}```\n",
        "documents": f"%YAML 1.1\n---\nversion: 1.0\nfolders:\n{PLAIN}...\n---\n",
        "tab-after-colon": PLAIN.replace("context: ", "context:\t"),
        "json": '{"models": {"j": {"path": "qwén.gguf", "context": 2048, "stop": null}}}',
        "one-folder": "folders: found",
        "empty": "# nothing yet\n",
    }
    encoded = {name: PLAIN.encode(name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")}
    encoded |= {f"{name}-bom": f"\ufeff{PLAIN}".encode(name) for name in encoded}
    return {f"{name}.yaml": data for name, data in ({name: t.encode() for name, t in texts.items()} | encoded).items()}
