name: Make on a GPU

on:
  workflow_call:
    inputs:
      name:
        required: true
        type: string
      targets:
        required: true
        type: string
      minutes:
        default: 60
        type: number

permissions:
  contents: read

jobs:
  make:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: ${{ inputs.minutes }}
    steps:
      - uses: actions/checkout@v5
        with:
          # The commit that was approved or labelled, even if another has been pushed since.
          ref: ${{ github.event.review.commit_id || github.event.pull_request.head.sha }}
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # SGLANG_VENV, FULL_MODEL and FULL_ARGS come from the runner's `.env` file: a fork's pull request gets no `vars`.
      - run: |
          case "$TARGETS" in *sglang*) export OWN_SGLANG="${SGLANG_VENV:?set it in the .env file of this runner}" ;; esac
          export MODEL="${FULL_MODEL:-deepseek-ai/DeepSeek-V2-Lite}" ARGS="${FULL_ARGS:---baseline}"
          echo "$TARGETS" | xargs make --keep-going
        env:
          TARGETS: ${{ inputs.targets }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: gpu-${{ inputs.name }}
          path: build/accuracy
