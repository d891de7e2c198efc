"""The file's `__main__.py`. Any Python 3 can read it, and be told if it is too old."""

import sys

if __name__ == "__main__":
    if sys.hexversion < 0x030B0000:
        sys.exit("error: The patches need Python 3.11 or newer. Use such an image.")
    from vllm_patches.patcher.commands import main

    main()
