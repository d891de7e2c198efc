# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`python -m vllm.entrypoints.vocab`, as this release has no `vllm` command."""

from vllm.vocab.v0.frontend.subcommand import main

if __name__ == "__main__":
    main()
