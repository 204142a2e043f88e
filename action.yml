name: seqaudit
description: Block a sequential recommender that became easier to manipulate
inputs:
  model:
    description: The checkpoint to audit
    required: true
  data:
    description: The log of interactions
    required: true
  policy:
    description: A policy file. Give it with limits, or a baseline, or both
  baseline:
    description: The report.json of the model that you trust
  items:
    description: The model's item ids in index order, if the checkpoint lacks them
  titles:
    description: A table of item ids and titles
  server:
    description: The URL of a seqaudit server, to run the audit there
  api-key:
    description: The server's key
  arguments:
    description: Further arguments of `seqaudit audit`, one a line, such as --set=max_len=50
  gpu:
    description: Set to true on a runner with an NVIDIA GPU, to install the CUDA build of torch
    default: "false"
  out:
    description: The directory for the report
    default: seqaudit-report
outputs:
  verdict:
    description: pass, fail or inconclusive; empty if there is no report
    value: ${{ steps.audit.outputs.verdict }}
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v7
      with:
        python-version: "3.14"
        update-environment: false # later steps keep their own Python
    - name: Install seqaudit
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        SERVER: ${{ inputs.server }}
        GPU: ${{ inputs.gpu }}
      run: |
        # In a container job, the interpreter is not at the path where it looks for libpython.
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        "$PYTHON" -m venv "$RUNNER_TEMP/seqaudit"
        pip_install() { "$RUNNER_TEMP/seqaudit/bin/pip" install --quiet "$@"; }
        if [ -n "$SERVER" ]; then
          pip_install --group "$GITHUB_ACTION_PATH/pyproject.toml:client"
          pip_install --no-deps "$GITHUB_ACTION_PATH"
        else
          [ "$GPU" = true ] || pip_install torch --index-url https://download.pytorch.org/whl/cpu
          pip_install "${GITHUB_ACTION_PATH}[onnx]"
        fi
    - id: audit
      name: Audit
      shell: bash
      # Inputs reach the script as variables, so that the shell never reads them as code.
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        MODEL: ${{ inputs.model }}
        DATA: ${{ inputs.data }}
        POLICY: ${{ inputs.policy }}
        BASELINE: ${{ inputs.baseline }}
        ITEMS: ${{ inputs.items }}
        TITLES: ${{ inputs.titles }}
        SERVER: ${{ inputs.server }}
        SEQAUDIT_API_KEY: ${{ inputs.api-key }}
        ARGUMENTS: ${{ inputs.arguments }}
        OUT: ${{ inputs.out }}
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        flags=(--require-gate "--out=$OUT" ${POLICY:+"--policy=$POLICY"} ${BASELINE:+"--baseline=$BASELINE"})
        flags+=(${ITEMS:+"--items=$ITEMS"} ${TITLES:+"--titles=$TITLES"} ${SERVER:+"--server=$SERVER"})
        while read -r line; do flags+=(${line:+"$line"}); done <<< "$ARGUMENTS"
        code=0
        "$RUNNER_TEMP/seqaudit/bin/seqaudit" audit "${flags[@]}" -- "$MODEL" "$DATA" || code=$?
        verdicts=([0]=pass [1]=fail [3]=inconclusive)
        if [ -n "${verdicts[code]}" ]; then
          cat -- "$OUT/report.md" >> "$GITHUB_STEP_SUMMARY"
          echo "verdict=${verdicts[code]}" >> "$GITHUB_OUTPUT"
        fi
        exit "$code"
