# Finds the CUDA toolkit, and sets FLASHGRAD_HAS_CUDA.

set(FLASHGRAD_HAS_CUDA OFF)
