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
  link1: &link1 {<<: *link0}
  link2: &link2 {<<: *link1}
  link3: &link3 {<<: *link2}
  link4: &link4 {<<: *link3}
  link5: &link5 {<<: *link4}
  link6: &link6 {<<: *link5}
  link7: &link7 {<<: *link6}
  link8: &link8 {<<: *link7}
  link9: &link9 {<<: *link8}
  link10: &link10 {<<: *link9}
  link11: &link11 {<<: *link10}
  link12: &link12 {<<: *link11}
  link13: &link13 {<<: *link12}
  link14: &link14 {<<: *link13}
  link15: &link15 {<<: *link14}
  link16: &link16 {<<: *link15}
  link17: &link17 {<<: *link16}
  link18: &link18 {<<: *link17}
  link19: &link19 {<<: *link18}
