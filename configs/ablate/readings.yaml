# Interpretations of the paper of Zhang et al. Combine with a protocol.
method: svcil_paper
sweep:
  - # The default, and then with the SVM on balanced classes, as in all runs below.
    memory.store: [images]
    loss.classes: [all]
    loss.feature_reduction: [mean]
    train.clip_norm: [null]
    train.later_learning_rate: [null]
    svm.refit: [false, true]
  - # A lower learning rate after the first task.
    memory.store: [images]
    loss.classes: [all]
    loss.feature_reduction: [mean]
    train.clip_norm: [null]
    train.later_learning_rate: [0.01]
    svm.refit: [true]
  - # Equation 9 as written.
    memory.store: [images]
    loss.classes: [new]
    loss.feature_reduction: [mean]
    train.clip_norm: [null]
    train.later_learning_rate: [null]
    svm.refit: [true]
  - # Equation 7 as written, without and with equation 9.
    memory.store: [images]
    loss.classes: [all, new]
    loss.feature_reduction: [sum]
    train.clip_norm: [1]
    train.later_learning_rate: [null]
    svm.refit: [true]
  - # No stored image. The features stay valid only if the backbone barely changes.
    memory.store: [features]
    loss.feature_reduction: [sum]
    train.clip_norm: [1]
    train.later_learning_rate: [null, 0.01]
    svm.refit: [true]
