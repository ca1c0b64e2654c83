"""The RBF support vector machine: its parameters, solvers and predictor."""
