- id: validate-config
  name: validate DeepSpeed configs
  description: Find the mistakes in DeepSpeed and Accelerate configs before a run does.
  entry: validate-config --discover
  language: python
  files: (?i)\.(json|hjson|jsonc|json5|conf|config|cfg|yaml|yml)$
  # One process, so that an Accelerate file and the config that it names are checked together.
  require_serial: true
