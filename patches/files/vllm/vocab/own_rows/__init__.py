# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Serves the rows of the embedding and the head that a LoRA adapter brings along.

`saved` reads them as peft stores them, `differences` finds those that are not the
model's, `needs` says which engine options serve them, and `slots` applies them.
"""
