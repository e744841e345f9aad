# ports sweep examples/sweep.yaml --out runs/kernels
name: cifar-kernels
description: Do the best kernel sizes carry over from one framework to the other?
method: grid
metric:
  name: val_accuracy
  goal: maximize
parameters:
  framework:
    values: [keras, torch]
  kernel_size_1:
    values: [3, 5, 7]
  kernel_size_2:
    values: [3, 5, 7]
  model:
    value: cifar_cnn
  data:
    value: cifar10 # or pass --data FILE.npz
  epochs:
    value: 10
