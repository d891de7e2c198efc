# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A model's three sizes: its config's, its checkpoint's rows and its tokenizer's.

These rules import nothing else of vLLM.
"""
