# Every method, with its default settings. Combine with cifar100/small.
sweep:
  - {method: [svcil], seed: [0, 1, 2], memory.bytes: [1240640], memory.store: [images, features]} # icarl's bytes
  - {method: [svcil_paper, icarl, podnet, fecam, ranpac], seed: [0, 1, 2]}
  - {method: [svcil, finetune, replay, ewc, lwf, pass, teen, simplecil, joint]}
  - {method: [der, wa, bic, foster, il2a, ssre, praka, fser, topic, cec, cfscil]}
