- id: validate-config
  name: validate DeepSpeed configs and launches
  description: Find the mistakes in DeepSpeed configs, launch scripts and recipes before a run does.
  entry: validate-config --discover
  language: python
  files: |
    (?ix)
      \.(json|hjson|jsonc|json5|conf|config|cfg|yaml|yml)$
    | \.(sh|bash|slurm|sbatch|slrm|sl|job|pbs|sub)$
    | \.(md|markdown|mdx|qmd|rst|ipynb)$
    | (^|/)[^./]+$
  # One process, so that a launch and the config that it names are checked together.
  require_serial: true
