"""Parts of GPU kernels that several spaces share. Each emits TIRx into the kernel being built."""
