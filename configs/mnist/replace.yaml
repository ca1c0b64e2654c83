# Forget one class and learn another, with no old images. A few minutes on two cores.
kind: generator
data:
  name: mnist
protocol:
  forget: 9
  learn: 1
sample:
  temperature: 1  # Digits are seldom ambiguous, so the full prior costs little score.
