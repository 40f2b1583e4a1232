"""The quantization that a program does itself."""
