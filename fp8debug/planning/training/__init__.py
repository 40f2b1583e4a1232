"""Plans for training: a recipe for each operand of each GEMM, by the error of the gradient."""
