# mnist/replace, with the forgotten digit audited against a model that never saw it.
kind: generator
data:
  name: mnist
protocol:
  forget: 9
  learn: 1
  audit: true
sample:
  temperature: 1
