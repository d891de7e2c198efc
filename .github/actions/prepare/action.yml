name: Prepare
description: Gives a job Python, room on its disk, and the downloads and kernels of earlier runs.

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11" # The only one that every release has wheels for.
    - name: Make room for two builds of PyTorch
      shell: bash
      run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
    - uses: actions/cache@v4
      with:
        # Both are keyed by content inside, so an older cache is safe.
        path: |
          .cache/cpu
          .cache/downloads
        key: builds-${{ env.RELEASE || 'default' }}-${{ hashFiles('patches/*/release.toml', 'patches/*/cpu-build.patch', 'patches/**/requirements-build.txt', 'patches/files-v1/cmake/**') }}
        restore-keys: builds-${{ env.RELEASE || 'default' }}-
