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
      - uses: ./.github/actions/prepare
      - run: .ci/run

  find-releases:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      versions: ${{ steps.find.outputs.versions }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - id: find
        run: echo "versions=$(jq -cn '$ARGS.positional | map(split("/")[1])' --args patches/*/release.toml)" >>"$GITHUB_OUTPUT"

  release:
    needs: find-releases
    strategy:
      fail-fast: false
      matrix:
        version: ${{ fromJSON(needs.find-releases.outputs.versions) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      RELEASE: ${{ matrix.version }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/prepare
      - name: Let Ray's tests make a network of their own
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test SUITE=unit
      - run: make test SUITE=engine
      - run: make prove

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
