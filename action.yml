name: Validate DeepSpeed configs and launches
description: Finds the mistakes in DeepSpeed configs, launch scripts and recipes, and annotates their lines.
branding:
  icon: shield
  color: blue

inputs:
  paths:
    description: Files and directories, one a line.
    default: .
  args:
    description: More flags for validate-config, separated by spaces, such as --strict --world-size 8.
    default: ""
  sarif-file:
    description: Where to write a SARIF log as well, for code scanning.
    default: ""
  python-version:
    description: The Python that runs the linter. The job's own Python is left as it is.
    default: "3.12"

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false
    - name: Install ds_guard
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      # Outside the hosted runners' tool cache, this Python finds its own library only through the variable.
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        "$PYTHON" -m venv "$RUNNER_TEMP/ds_guard"
        "$RUNNER_TEMP/ds_guard/bin/python" -m pip install --quiet "$GITHUB_ACTION_PATH"
    - name: Validate
      shell: bash
      # Inputs arrive as variables, so that the shell never reads them as code.
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        INPUT_PATHS: ${{ inputs.paths }}
        INPUT_ARGS: ${{ inputs.args }}
        INPUT_SARIF_FILE: ${{ inputs.sarif-file }}
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        read -r -a words <<< "--format=github ${INPUT_ARGS//$'\n'/ }"
        paths=(--)
        while IFS= read -r path; do
          if [ -n "$path" ]; then paths+=("$path"); fi
        done <<< "$INPUT_PATHS"
        validate="$RUNNER_TEMP/ds_guard/bin/validate-config"
        if [ -n "$INPUT_SARIF_FILE" ]; then
          "$validate" "${words[@]}" --format=sarif "${paths[@]}" > "$INPUT_SARIF_FILE" || [ $? -eq 1 ]
        fi
        "$validate" "${words[@]}" "${paths[@]}"
