# The few-shot methods, with their default settings. Combine with cifar100/fewshot_small.
sweep:
  method: [svcil, svcil_paper, teen, topic, cec, cfscil]
