name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0 # A test builds the series as it was first released.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11" # The only one that every release has wheels for.
      - name: Make room for two builds of PyTorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - uses: actions/cache@v4
        with:
          # Both are keyed by content inside, so an older cache is safe.
          path: |
            .cache/cpu
            .cache/downloads
          key: builds-${{ hashFiles('patches/*/release.toml', 'patches/*/cpu-build.patch', 'patches/**/requirements-build.txt', 'patches/files-v1/cmake/**') }}
          restore-keys: builds-
      - run: .ci/run

  # Fails when the newest release needs a maintainer; its summary has the verdicts.
  bump:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Try the series on the newest release
        shell: bash
        run: make bump TO=newest | sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"
