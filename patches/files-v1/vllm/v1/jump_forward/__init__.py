# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Appends the text that a constraint forces, instead of sampling it token by token."""
