# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
#
# The `torch` target of a portable CPU build. The package index has only CUDA
# builds of PyTorch for Linux, and their find_package(Torch) fails without the
# CUDA toolkit. CPU kernels need only the libraries that every build contains.

run_python(TORCH_INSTALL_PREFIX
  "import os, torch; print(os.path.dirname(torch.__file__))"
  "Failed to locate torch")

add_library(torch INTERFACE IMPORTED)
target_include_directories(torch INTERFACE
  "${TORCH_INSTALL_PREFIX}/include"
  "${TORCH_INSTALL_PREFIX}/include/torch/csrc/api/include")
target_link_libraries(torch INTERFACE
  "${TORCH_INSTALL_PREFIX}/lib/libtorch_cpu.so"
  "${TORCH_INSTALL_PREFIX}/lib/libc10.so")
