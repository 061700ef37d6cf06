"""The parts of tools/compile_for_gpu.py."""
