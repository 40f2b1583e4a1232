# A package, so that Hugging Face's `kernels` cannot hide it.
