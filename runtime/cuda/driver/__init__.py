"""All that touches CuPy, the driver, NVRTC, cuBLASLt and cuDNN."""
